"""The failures we expect. Each message names a cause and, where there is one, a remedy."""


class PluginError(Exception):
    """Shown to a person as one line, never as a traceback."""


class ConfigError(PluginError):
    """A flag or a config file is wrong."""


class NoConfigChosen(ConfigError):
    """None of several configs is for this node, which a node label can change."""


class ParseError(PluginError):
    """A CLI's output, an annotation or a file is not in the expected form."""


class CommandError(PluginError):
    """A vendor CLI failed or ran out of time."""


class NotFound(CommandError):
    """A vendor's CLI is not installed, or says that there are no devices."""


class KubeletError(PluginError):
    """The kubelet did not answer."""


class StateError(PluginError):
    """The state directory could not be written."""


class ApiError(PluginError):
    """The API server refused a request, or could not be reached (status 0)."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status

    @property
    def denied(self) -> bool:
        """The server understood the request and will say no again: RBAC, a webhook, a policy or a size limit."""
        return self.status in (400, 403, 413, 422)


class SilentWatch(ApiError):
    """An open watch brought nothing for a long time. The link may be dead, or nothing may have changed."""


class Refusal(PluginError):
    """A container cannot be served safely. The message ends up in its pod's status."""


class Conflict(Refusal):
    """Another container holds what was assigned. A fresher list of the pods may show it free."""


class TemporaryConflict(Conflict):
    """A conflict whose holder is on its way out, so it is worth waiting for."""
