"""Progress bars, which appear only in a terminal."""

from collections.abc import Callable
from functools import partial


class Progress:
    def __init__(self) -> None:
        import rich.console  # Importing needlefish is spared these.
        import rich.progress

        console = rich.console.Console(stderr=True)
        self._bars = rich.progress.Progress(
            console=console,
            transient=True,
            redirect_stdout=False,
            speed_estimate_period=600,  # One block may take minutes.
            refresh_per_second=2,
            disable=not console.is_terminal,
        )

    def __enter__(self) -> "Progress":
        self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bars.disable:  # Older releases of rich would print an empty line.
            self._bars.stop()

    def task(self, description: str, total: int) -> Callable[[], object]:
        """Adds a bar, and returns a function that counts one of its steps."""
        return partial(self._bars.advance, self._bars.add_task(description, total=total))
