#!/bin/sh
# Installs vllm, sglang or llama for the tests on a CPU, each into an environment of its own, outside the repository.
set -eu
engine=$1
root=${TEST_ENGINES_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/kvroute/engines}
home=$root/$engine
repository=$(cd "$(dirname "$0")/.." && pwd)
recipes=$repository/tests/support/engine_recipes

stamp=$(cat "$0" "$recipes/$engine".* | cksum)
[ "$(cat "$home/.installed" 2>/dev/null)" = "$stamp" ] && exit 0
echo "Installing $engine into $home"

# pip fetches torch, so that its settings can choose the CPU build. uv does the rest, since it can leave packages out.
python_environment() {
    [ -x "$home/bin/python" ] || "${PYTHON:-python3}" -m venv "$home"
    "$home/bin/python" -m pip install -q --no-deps --no-compile "$(grep '^uv==' "$repository/constraints.txt")" torch==2.13.0
    "$home/bin/python" -c 'from importlib.metadata import version; print("torch==" + version("torch"))' >"$home/overrides.txt"
    printf '%s; sys_platform == "never"\n' torchvision torchaudio torchcodec >>"$home/overrides.txt"
    install -r "$recipes/$engine.txt"
}

install() {
    "$home/bin/uv" pip install -q --system-certs --python "$home/bin/python" --override "$home/overrides.txt" "$@"
}

case $engine in
vllm)
    python_environment
    # For transfers between prefill and decode engines. These too would bring CUDA.
    install --no-deps nixl==1.5.2 nixl-cu12==1.5.2
    ;;
sglang)
    python_environment
    # Its own list of dependencies is mostly CUDA kernels.
    install --no-deps sglang==1.0.1 mooncake-transfer-engine-non-cuda==0.3.13.post1
    "$home/bin/python" -c 'import ctypes; ctypes.CDLL("libibverbs.so.1")' 2>/dev/null ||
        { echo "Mooncake needs libibverbs, even over TCP. On Debian: apt-get install libibverbs1" >&2; exit 1; }
    # Not as sitecustomize, since Debian's Python has one of its own that comes first.
    site=$("$home/bin/python" -c 'import site; print(site.getsitepackages()[0])')
    cp "$recipes/sglang.py" "$site/sglang_on_cpu.py"
    echo 'import sglang_on_cpu' >"$site/sglang_on_cpu.pth"
    ;;
llama)
    command -v micromamba >/dev/null || { echo "llama-server is installed with micromamba, which is not on PATH." >&2; exit 1; }
    [ -x "$home/bin/llama-server" ] || micromamba create -q -y -p "$home" -c conda-forge --file "$recipes/llama.txt"
    # To write the test model in its format.
    "${PYTHON:-python3}" -m venv "$home/gguf"
    "$home/gguf/bin/python" -m pip install -q gguf safetensors
    ;;
esac
echo "$stamp" >"$home/.installed"
