#!/bin/sh
# Installs the package as a user would, outside the checkout and with no CUDA toolkit on the path.
#
#   tests/install.sh borrow WHEEL PYTHON   The wheel alone, beside the packages that PYTHON has.
#   tests/install.sh all WHEEL PYTHON      With PyTorch 2.11 and with the newest. Then from an sdist
#                                          and from a git URL, which both hold what is committed.
set -eu
checkout=$(cd "$(dirname "$0")/.." && pwd)
wheel=$(realpath "$2")
python=$3
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset CUDA_HOME CUDA_PATH LD_LIBRARY_PATH PYTHONPATH
export PATH="$work/env/bin:/usr/bin:/bin"

install() { pip install --quiet --disable-pip-version-check --no-compile "$@"; }
site_packages() { "$1" -c 'import sysconfig; print(sysconfig.get_path("platlib"))'; }

try() {
  python - "$work" <<'END'
import sys, torch, needlefish
assert needlefish.__file__.startswith(sys.argv[1]), needlefish.__file__
assert "transformers" not in sys.modules and not torch.cuda.is_initialized()
END
  needlefish doctor
  needlefish bench -n 512 -k 512 -m 1,16
}

bytes=$(wc -c <"$wheel")
echo "The wheel has $bytes bytes, and must have under 10 MB."
[ "$bytes" -lt 10000000 ]
"$python" -m venv env

if [ "$1" = borrow ]; then
  # A folder that is added in this way runs none of its own .pth files, so an editable install hides.
  site_packages "$python" >"$(site_packages python)/borrowed.pth"
  install --no-deps --ignore-installed "$wheel"
  try
  exit
fi

install "$wheel" 'torch==2.11.*'
try
install --upgrade torch
try

git clone --quiet "$checkout" clone
install build
python -m build --sdist --outdir . clone >/dev/null
for source in needlefish-*.tar.gz "git+file://$checkout"; do
  pip uninstall --quiet --yes needlefish
  install "$source"
  try
done
