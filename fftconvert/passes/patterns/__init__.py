"""Matches transforms in a graph. A new pattern is one function and one entry in MATCHERS."""

from collections.abc import Callable

from ...graph.ir import Node, Scope, get_op_type
from ...graph.op_traits import Trait, get_op_types
from ..errors import NearMatchError, UnsupportedNodeError
from ..matches import TransformMatch
from .auxiliary import match_complex_product, match_mel_bank, match_window
from .basis import match_basis
from .constant_folding import fold_constant_match
from .dft import match_contrib_dft, match_dft
from .framing import extend_dft_to_stft
from .overlap_add import match_col2im, match_diagonal_conv, match_scatter
from .quantized_basis import QUANTIZED_WEIGHT_INPUTS, report_quantized_basis
from .registry import MatchRegistry
from .stft import match_stft

MATCHERS: dict[str, Callable[[Node, MatchRegistry], TransformMatch | None]] = {
    "DFT": lambda node, registry: extend_dft_to_stft(match_dft(node, registry), registry),
    "STFT": match_stft,
    "Col2Im": match_col2im,
    "ConvTranspose": lambda *args: match_diagonal_conv(*args) or match_basis(*args),
    "MelWeightMatrix": match_mel_bank,
    **dict.fromkeys(QUANTIZED_WEIGHT_INPUTS, report_quantized_basis),
    **dict.fromkeys(("com.microsoft.Rfft", "com.microsoft.Irfft"), match_contrib_dft),
    **dict.fromkeys(("Conv", *get_op_types(Trait.MATRIX_PRODUCT)), match_basis),
    **dict.fromkeys(get_op_types(Trait.SCATTER), match_scatter),
    **dict.fromkeys(get_op_types(Trait.WINDOW), match_window),
    **dict.fromkeys(get_op_types(Trait.COMPLEX_PRODUCT), match_complex_product),
}


def find_matches(main: Scope) -> MatchRegistry:
    """Run the matchers on every node of `main` and its subgraphs, in graph order."""
    registry = MatchRegistry()
    for node in main.iterate_nodes():
        matcher = MATCHERS.get(get_op_type(node))
        if matcher is None or node in registry.nodes:
            continue
        try:
            if (match := matcher(node, registry)) and (match := fold_constant_match(match)):
                registry.add_match(match)
        except UnsupportedNodeError as error:
            registry.errors.append(error)
        except NearMatchError as error:
            registry.near_misses.append(str(error))
    return registry
