"""The variables and files that do not count as sources, though a task names or reads them."""

import os
import re

_SET_FOR_US = re.compile(
    r"_?|_arraynode_\d+|(OLD)?PWD|PATH|HOME|USER|LOGNAME|HOSTNAME|SHELL|SHLVL|TERM|COLORTERM|TMPDIR|TE?MP|DISPLAY"
    r"|LINES|COLUMNS|IFS|RANDOM|SECONDS|PPID|E?UID|STY|JOB_COMPLETION_INDEX|(CUDA|ROCR)_VISIBLE_DEVICES"
    r"|\w+_(NUM|MAXIMUM)_THREADS|(ARRAYNODE|BASH|DBUS|KUBERNETES|PBS|SBATCH|SLURMD?|SRUN|SSH|TMUX|XDG)(_\w+)?"
)
_CREDENTIAL = re.compile(
    r"(.*[_.-])?(TOKEN|SECRETS?|CREDENTIALS?|AUTH|COOKIE|PASS|(API|ACCESS|PRIVATE|SECRET)[_-]?KEY(_ID)?)"
    r"|.*PASS(WORD|WD|PHRASE)",
    re.IGNORECASE,
)
_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/", "/run/secrets/", "/var/run/secrets/")
_KEYS_OF_TOOLS = re.compile(r"/\.(aws|azure|kube|ssh|gnupg|config/gcloud)/|/\.(netrc|pgpass)$|\.(pem|token)$")


def is_ignored_variable(name: str) -> bool:
    """Return whether a variable is a credential, or is set by arraynode, a shell or a scheduler."""
    return bool(_SET_FOR_US.fullmatch(name) or _CREDENTIAL.fullmatch(name))


def is_system_file(path: str) -> bool:
    """Return whether a full path is the system's. /dev/shm is an ordinary folder that is kept in memory."""
    return path.startswith(_SYSTEM_FOLDERS) and not path.startswith("/dev/shm/")


def is_credential_file(path: str) -> bool:
    """Return whether a full path looks like credentials. A file that an item names is a source regardless."""
    stem = os.path.splitext(os.path.basename(path))[0]
    return bool(_KEYS_OF_TOOLS.search(path) or _CREDENTIAL.fullmatch(stem))
