"""The `attend` stage with `wgmma`. It takes whatever the portable kernel takes."""

import functools

from glm_jax._src.ops.attention import kernels

attend = functools.partial(kernels.attend, target="glm_hopper_sparse_attention")
