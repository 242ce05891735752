"""Model families, and the loading of their checkpoints. The names here are those that a new family needs."""

from graphsafe.models.decoder import Decoder
from graphsafe.models.parts import Parts
from graphsafe.models.settings import number_of, require_setting, windows_of
from graphsafe.models.weights import Weights

__all__ = ["Decoder", "Parts", "Weights", "number_of", "require_setting", "windows_of"]
