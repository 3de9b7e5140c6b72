"""Parts a Markdown file into its front matter and its body."""

from frontmatter.default_handlers import YAMLHandler

from cuecard.core.errors import ConfigError


def split_front_matter(text: str, file: str) -> tuple[str, str, int]:
    """The front matter, the body, and the line on which the body begins.

    Blank lines lead the front matter, so that its line numbers are those of the file.
    """
    head, body, handler = "", text, YAMLHandler()
    if handler.detect(trimmed := text.lstrip()):
        try:
            keys, body = handler.split(trimmed)
        except ValueError:
            problem = "the front matter is never closed. End it with a line of ---."
            raise ConfigError(f"{file}:1: {problem}") from None
        head = "\n" * text.count("\n", 0, len(text) - len(trimmed) + trimmed.index(keys)) + keys
    body = body.lstrip("\n")
    return head, body, text.count("\n", 0, len(text) - len(body)) + 1
