from collections.abc import Iterable

from lightning_safe.core.builtin import BuiltinCheck
from lightning_safe.core.frames import user_line
from lightning_safe.errors.failure import Failure
from lightning_safe.findings import Finding
from lightning_safe.migration.old_hooks import old_hooks, unfit_hook


class OldHooks(BuiltinCheck):
    """Warns of a hook that Lightning 2 never calls, or calls with other arguments."""

    name = "old-hooks"

    def before_setup(self) -> None:
        self.run.report.warn_from_leader(*self._found())

    def explain(self, failure: Failure) -> Iterable[Finding]:
        """Where Lightning refuses a hook, or fails to call it, the traceback has no line of the user's."""
        if not isinstance(failure.error, NotImplementedError | TypeError | RuntimeError) or user_line(failure.lines):
            return ()
        text, found = str(failure.error), self._found()
        refused = [finding for finding, name in found.items() if f"`{name}`" in text or f".{name}() missing" in text]
        if refused and isinstance(failure.error, NotImplementedError):  # This comes before the warnings.
            return dict.fromkeys([*refused, *found])
        if not refused and isinstance(failure.error, TypeError):
            return filter(None, [unfit_hook(self.run.hook_owners(), text)])
        return refused

    def _found(self) -> dict[Finding, str]:
        return old_hooks(self.run.hook_owners())
