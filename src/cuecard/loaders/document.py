"""The YAML reader under its former name."""

from cuecard.core.yaml_reader import Document as Document
from cuecard.core.yaml_reader import Node as Node
