"""Which of a project's files a model may see only after a yes."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from cuecard.core.ignored import Ignored

IGNORED = "ignored by git"
_CREDENTIALS = "a usual place for credentials"


def _ending(*names: str) -> Callable[[str], object]:
    """Tells whether a path's last parts are one of these expressions."""
    return re.compile(rf"/(?:{'|'.join(names)})\Z", re.IGNORECASE | re.DOTALL).search


_is_history = _ending(r"\.(git|hg|svn)(/.*)?")
_is_in_credentials = _ending(
    r"\.(ssh|aws|azure|gnupg|kube|oci|password-store|secrets|terraform\.d)(/.*)?",
    r"\.config/(gcloud|gh|glab-cli|op|rclone|doctl)(/.*)?",
    r"(\.local/share|Application Support|AppData/Local)/(cuecard|keyrings)(/.*)?",
)
_is_credentials = _ending(
    r"\.env([-_.][^/]*)?|[^/]*\.env|\.envrc|\.dev\.vars|\.flaskenv",
    r"[._]netrc|\.(npmrc|pypirc|pgpass|pg_service\.conf|my\.cnf|mylogin\.cnf|htpasswd)",
    r"\.(git-credentials|vault-token|s3cfg|boto|dockercfg|docker/config\.json|m2/settings\.xml)",
    r"(\.|\.cursor/|\.vscode/)mcp\.json|\.claude(/settings\.local)?\.json|auth\.json",
    r"id_(rsa|dsa|ecdsa|ed25519)([-_.][^/]*)?",
    r"[^/]*\.(pem|key|p8|p12|pfx|ppk|jks|keystore|kdbx|tfstate(\.backup)?|tfvars(\.json)?)",
    r"([^/]*[-_.])?(credentials|secrets?)\.(json|ya?ml|toml|ini|xml|txt|properties)",
    r"\.?(credentials|secrets)|(client_secret|service[-_]?account)[^/]*\.json",
    r"([^/]*\.)?kubeconfig|\.\w+_history|huggingface/token",
)
_is_sample = _ending(r"[^/]*\.(example|sample|template|dist|pub)", r"(example|sample)\.env")
# These are written for a model to read, though people often keep them out of git.
_is_instruction = _ending(
    r"(AGENTS|CLAUDE|GEMINI)(\.local|\.override)?\.md|\.\w+rules|copilot-instructions\.md",
    r"\.\w+/(rules|skills|instructions)/.*\.(md|mdc|markdown)",
)


class PrivateFiles:
    """Judges the paths of the project at `root`, as its ignore files are now."""

    def __init__(self, root: str | os.PathLike[str]) -> None:
        root = Path(os.path.realpath(root))
        self._inside, self._ignored = root.as_posix().rstrip("/") + "/", Ignored(root)

    def why(self, path: str | os.PathLike[str]) -> str | None:
        """Why what `path` leads to needs a yes, in words that follow "it is". None if not."""
        target = Path(os.path.realpath(path))
        is_folder, name = os.path.isdir(target), f"/{Path(path).name}"
        if not is_folder and _is_credentials(name) and not _is_sample(name):
            return _CREDENTIALS  # such as a .env that is a link to a file of any name
        return self.why_real(target, is_folder)

    def why_real(self, target: Path, is_folder: bool) -> str | None:
        """The same for a path that holds no link, without a look at the disk."""
        name = target.as_posix()
        end = "/" + "/".join(name.rsplit("/", 2)[-2:])  # trying every part would slow a search
        if _is_history(name):
            return "part of the repository's history and settings"
        if _is_in_credentials(name) or (
            not is_folder and _is_credentials(end) and not _is_sample(end)
        ):
            return _CREDENTIALS
        if name.startswith(self._inside) and target.name and self._ignored(target, is_folder):
            return None if _is_instruction(name) else IGNORED
        return None


def why_private(path: str | os.PathLike[str], root: str | os.PathLike[str]) -> str | None:
    """`PrivateFiles.why` for a single path."""
    return PrivateFiles(root).why(path)
