#!/bin/sh
# Installs the real coding agents for the tests, outside the repository, without running their install scripts.
set -eu
home=${TEST_AGENTS_DIR:-${TEST_ENGINES_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/kvroute/engines}/agents}
packages="@anthropic-ai/claude-code@2.1.358 @openai/codex@0.177.4 opencode-ai@1.19.5"

[ "$(cat "$home/.installed" 2>/dev/null)" = "$packages" ] && exit 0
command -v npm >/dev/null || { echo "The agents are installed with npm, which is not on PATH." >&2; exit 1; }
echo "Installing the agents into $home"
mkdir -p "$home"
# shellcheck disable=SC2086
npm install --prefix "$home" --ignore-scripts --no-audit --no-fund --save-exact $packages
echo "$packages" >"$home/.installed"
