#!/bin/sh
# Makes sure that the tests have a nats-server: the one on PATH, else Debian's, unpacked into $1 without root.
set -eu
bin=$1
if command -v nats-server >/dev/null || [ -x "$bin/nats-server" ]; then
    exit 0
fi

unpack() (
    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
    mkdir -p "$work/lists/partial" "$work/cache"
    # Package lists of our own, since the system's may be missing and only root can refresh them.
    set -- -qq -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work/cache" -o "APT::Sandbox::User=$(id -un)"
    (cd "$work" && { apt-get "$@" update || true; } && apt-get "$@" download nats-server) &&
        dpkg-deb -x "$work"/nats-server_*.deb "$work/root" &&
        cp "$work"/root/usr/*bin/nats-server "$bin/"
)

if command -v apt-get >/dev/null && echo "Unpacking the nats-server package into $bin" && unpack; then
    exit 0
fi
echo "The tests need nats-server on PATH. Install it with 'brew install nats-server', with your system's" \
    "package manager, or from https://nats.io/download/." >&2
exit 1
