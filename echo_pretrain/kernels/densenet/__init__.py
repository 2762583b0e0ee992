"""timm's DenseNet in Triton, on visible patches or on whole frames. The reference is `nets/packed_densenet`.

A feature map is a matrix [row_count, channels]: patch by patch, then each patch's pixels in row-major order.
A whole frame is one patch. Features are stored before normalization, and BatchNorm and ReLU are applied on
load. Each reduction writes one partial sum per program, and these are added in a fixed order, so results are
deterministic without atomics.

Only `support` can be imported without Triton.
"""
