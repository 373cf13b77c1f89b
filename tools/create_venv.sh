#!/usr/bin/env bash
# Usage: create_venv.sh DIRECTORY
# Creates a virtual environment with the Python version in .python-version. If that version is not
# on PATH, uv downloads it.
set -euo pipefail
venv_directory="$1"
version="$(tr -d '[:space:]' <"$(dirname "$0")/../.python-version")"

for interpreter in "python$version" python3 python; do
  if [[ "$("$interpreter" --version 2>/dev/null)" == "Python $version."* ]]; then
    exec "$interpreter" -m venv "$venv_directory"
  fi
done

echo "Python $version is not on PATH; getting it through uv." >&2
if ! uv --version >/dev/null 2>&1; then
  bootstrap_directory="$(mktemp -d)"
  trap 'rm -rf "$bootstrap_directory"' EXIT
  # Outside the checkout, where .python-version cannot point pyenv at the missing version.
  (cd "$bootstrap_directory" && { python3 -m venv . || python -m venv .; })
  uv_path="$bootstrap_directory/bin:$bootstrap_directory/Scripts:$PATH"
  PATH="$uv_path" python -m pip install --quiet uv
fi
PATH="${uv_path:-$PATH}" uv venv --seed --python "$version" "$venv_directory" || {
  echo "error: uv could not get Python $version. Install it, or name another interpreter:" \
    "make test PYTHON=python3.15" >&2
  exit 1
}
