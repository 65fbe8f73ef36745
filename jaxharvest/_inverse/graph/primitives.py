"""Families of JAX's primitives, by name, that several modules treat alike."""

_COPIES = (
    "identity copy name stop_gradient optimization_barrier sow select_n reshape slice squeeze "
    "broadcast_in_dim transpose rev concatenate stack split unstack pad tile gather scatter "
    "dynamic_slice dynamic_update_slice pvary reshard sharding_constraint ppermute all_to_all "
    "all_gather"
)
# These only copy elements of their operands.
COPIES = frozenset(_COPIES.split())
# These change a value's type or layout, and not its elements.
RETYPING = {"pvary", "reshard", "sharding_constraint", "device_put", "layout_constraint"}

SUMS = ("add", "add_any", "sub")
ADDITIVE = (*SUMS, "neg")
# These sum many products, and take a `precision`.
PRODUCTS = ("dot_general", "conv_general_dilated")
# These are linear in each of their two operands.
BILINEAR = ("mul", *PRODUCTS)
FACTORISATIONS = frozenset({"eigh", "eig", "svd", "qr"})
