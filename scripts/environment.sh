# Sourced by the other scripts: makes .venv if it is missing or out of date, and puts it on PATH.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
export PATH="$PWD/.venv/bin:$PATH" PIP_DISABLE_PIP_VERSION_CHECK=1
# Compiling all of torch and transformers takes minutes, so modules are compiled and kept as they are first imported.
unset PYTHONDONTWRITEBYTECODE

wanted=$(cat pyproject.toml requirements-dev.txt scripts/environment.sh | cksum)
if [[ $(cat .venv/.installed 2>/dev/null) != "$wanted" ]]; then
  echo "Setting up .venv" >&2
  [[ -x .venv/bin/python ]] || "${PYTHON:-python3}" -m venv .venv
  # torch first: its CUDA build asks for another Triton, so the two pins cannot be resolved together.
  python -m pip install --quiet --no-compile torch==2.13.0
  python -m pip install --quiet --no-compile --editable ".[transformers,plot]"
  python -m pip install --quiet --no-compile --no-warn-conflicts --requirement requirements-dev.txt
  echo "$wanted" >.venv/.installed
fi
