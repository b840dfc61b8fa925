"""The delegate's C++ half, for ExecuTorch's Python runtime."""

import ctypes
from importlib import import_module
from importlib.metadata import version
from importlib.resources import as_file, files

_PREFIX, _SUFFIX = "libneedlefish_executorch-", ".so"


def load() -> None:
    """Registers "NeedlefishBackend" with `executorch.runtime`. Call it before loading a method.

    ExecuTorch has no stable ABI, so this raises `RuntimeError` unless needlefish was built for
    the release that is installed. Exporting needs neither this call nor that build.
    """
    installed = version("executorch").partition("+")[0]
    # An editable install keeps its libraries in another folder than its Python files.
    with as_file(files("needlefish") / "libneedlefish_torch.so") as binding:
        libraries = {
            path.name.removeprefix(_PREFIX).removesuffix(_SUFFIX): path
            for path in binding.parent.glob(f"{_PREFIX}*{_SUFFIX}")
        }
    if installed not in libraries:
        built = f"for ExecuTorch {', '.join(libraries)}" if libraries else "without its delegate"
        raise RuntimeError(
            f"load: needlefish was built {built}, and ExecuTorch {installed} is installed. Install "
            "needlefish again with --no-build-isolation "
            "-C cmake.define.NEEDLEFISH_BUILD_EXECUTORCH=ON"
        )
    import_module("executorch.runtime")  # It loads the libraries that ours needs.
    ctypes.CDLL(str(libraries[installed]))
