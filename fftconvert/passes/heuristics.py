"""The thresholds that trade speed, accuracy or conversion time. None changes what a model means."""

# Pass manager
MAX_PASS_STEPS = 1000
"""Passes that may change one model, in addition to one per node of the original."""

# Pattern matching
MAX_FRAMING_DEPTH = 12
"""Nodes between a signal and its frames."""
MAX_INDEX_DEPTH = 32
"""Nodes of integer arithmetic that are evaluated symbolically for one index tensor."""
MIN_BASIS_TAPS = 16
MIN_BASIS_BINS = 4
"""A smaller weight matrix is not tested for being a DFT."""
MAX_LINEAR_NODES = 128
"""Nodes of one linear subgraph that is evaluated on test rows."""
MAX_PROBED_ROW_SIZE = 1 << 16
"""Elements in one such row."""
MAX_DFT_FACTOR = 256
MAX_DFT_FACTOR_COUNT = 3
MAX_FACTORED_DFT_ERROR = 5e-6
"""The largest error of any bin of a factored DFT, relative to the RMS of the spectrum."""
MAX_ASSIGNED_SLICES = 4
"""Slices that replace one chain of slice assignments."""

# Inexact constant-weight DFTs
MAX_BASIS_ERROR = 1e-3
"""The largest error of a weight that is replaced, relative to the peak of its row."""
MAX_NEAR_MISS_RESIDUAL = 0.1
"""The largest relative residual at which weights are reported as close to a DFT."""
MAX_GAIN_RATIO = 32
"""The largest ratio between the gains of two outputs. A wider range can whiten a spectrum."""
MAX_EXPONENT = 4
"""A power multiplies a relative error by its exponent."""

# Zero guard
MAX_SINGULARITY_CONSUMERS = 64
"""A non-finite value that reaches more nodes counts as unhandled, which bounds the search."""

# Mixed precision
FP16_ERROR_GOAL = 0.7
"""The fraction of the tolerance that the search aims at. Other inputs and a GPU round otherwise."""
MAX_FP32_SEARCH_SPLITS = 16
"""Bisections in one search. Each runs the model twice."""
MAX_FP32_PRUNING_STEPS = 8
"""Runs that then try to return parts of the chosen nodes to fp16."""
WEIGHT_COST_SHARE = 0.75
"""The part of a node's fp32 cost that comes from its weights. The rest is equal for all nodes."""
MAX_FP32_COST = 0.8
"""The search fails if it would keep a larger fraction of the model's cost in fp32."""

# Lowering
MIN_PLUGIN_FFT_LENGTHS = {"MatMul": 128}
MIN_NATIVE_FFT_LENGTHS = {"MatMul": 2048, "Conv": 4096}
"""The lengths from which a target is faster than a dense DFT, by `python -m benchmarks.lifts`."""
MAX_FRAMING_SLICES = 4
"""Slices per Concat. Frames that overlap more are built in several rounds."""
DYNAMIC_DFT_CHUNK_SIZE = 256
"""Samples that share one DFT matrix in a native transform of dynamic length."""

# Layout
MAX_POINTWISE_CONV_DISTANCE = 16
"""Nodes between a spectrum and a 1x1 Conv that is rewritten as a MatMul."""
POINTWISE_CONV_ALIGNMENT = 4
"""TensorRT pads other row lengths for Tensor Cores, which costs as much as two transposes."""
MATMUL_ROW_ALIGNMENT = 8
"""TensorRT pads other row lengths for Tensor Cores in a separate kernel."""
TENSOR_CORE_COLUMN_ALIGNMENT = 16
"""Tensor Cores are fastest on multiples of this column count."""

# Fusion: budgets
MAX_TRACE_STEPS = 3000
"""Tensor elements visited plus expression nodes created, to trace one element backward."""
MAX_TRACE_DEPTH = 100
"""Operators on one path of a backward trace."""
MAX_BACKWARD_NODES = 800
"""Nodes in the expression of one element that is traced backward."""
MAX_FORWARD_NODES = 400
"""Nodes in the expressions of one operator's outputs. A kernel repeats them for each register."""
MAX_EXPRESSION_DEPTH = 128
"""Nesting levels of any expression. The kernel compiler recurses once per level."""
MAX_INDEX_FACTORS = 64
"""Factors in all terms of one index polynomial."""
MAX_FUSED_FANOUT = 16
"""Consumers of one value, and stores of one output."""
MAX_FUSED_OUTPUTS = 8
MAX_FUSED_STAGES = 4
MAX_EPILOGUE_OPERATORS = 64
MAX_TABULATED_EXTENT = 1 << 16
"""Below this input extent, a broadcast is ruled out by enumeration, and above it by bounds."""

# Fusion: profitability
MAX_UNROLLED_EXTENT = 4
"""An axis this short, such as the complex parts, is reduced or broadcast term by term."""
MAX_TABLE_ELEMENTS = 1 << 14
"""A larger constant stays in the graph, as an input of the fused node."""
MAX_SMALL_MATRIX_WEIGHTS = 4096
"""On so few weights, Tensor Cores save less than another pass over the data costs."""
MAX_BANK_WEIGHTS_PER_BIN = 8
"""A denser filter bank is faster on Tensor Cores than as a banded product."""
MAX_MODE_CONTRACTION_LENGTH = 128
MAX_MODE_WEIGHT_USES = 64
"""An Einsum with a matrix for each mode is fused if each weight is used at most this often."""
MAX_FILTER_TAPS = 3
"""A kernel loads each tap again for every frame that contains the sample."""
MAX_EPILOGUE_TERMS = 64
"""Input elements that an epilogue node sums for one output element."""
