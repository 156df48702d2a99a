"""The thresholds of the rewrites and the planner. They decide speed and memory, and never what a program computes."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch


@dataclass(frozen=True)
class Policy:
    verify: bool = False  # check the graph after every pass; the tests and the fuzzer do
    checks_gradients: bool = True  # on a first call. `gradcheck` does that itself, and says more about a fault
    by_size: bool = True  # False leaves out the choices that would give a plan other steps at another size
    shares_lengths: bool = False  # kernels take the lengths of loops as arguments. A report shows them as numbers

    # A memory budget. Recomputation is weighed in bytes moved
    memory_budget: float | None = None  # the option of `jit`
    insists_on_budget: bool = True  # if not, it comes as close as it can
    segments_in_a_budget: int = 4  # so what is recomputed at one time adds at most a quarter to the budget
    budget_at_symbolic_sizes: float = 0.95  # leaves room for the share to drift before it is chosen again
    late_recomputation_cost: float = 0.05  # added at the last layer, so that a rising price takes equal ones in turn
    operations_per_byte: int = 32  # of a product; between a CPU's ratio and a GPU's
    fused_ops_per_pass: int = 16  # elementwise ops in a kernel that take as long as one pass over their values
    library_passes: int = 8  # over its operands and results, for a call whose operations are not known

    # Short reductions and constant sums
    unrolled_extent: int = 4  # points, boxes and complex pairs: written out, they fuse like elementwise work
    pair_extent: int = 16  # the same for coordinates of all pairs; each takes two accumulators in the backward pass
    short_scan: int = 2048  # a scan this short runs on chip, and is quicker to repeat than to save
    small_batch_outputs: int = 4096  # a leading axis over so few outputs is likely a batch, whose size will change
    constant_sum_nodes: int = 32  # bounds the search for a row that is constant but for one element

    # Matrix products
    thin_side: int = 4  # a product with a side this short is bound by memory, so it gains from fusing
    thin_multiplications: int = 1 << 17  # below this, a library call is quicker to start than a kernel is to build
    chunk_bytes: int = 16 << 20  # of a huge product, at a time: about what the last cache holds
    gpu_processors: int = 132  # an H100's. It is fixed, because chunks decide how a product is rounded
    gpu_tile: int = 128  # the side of the tile of a product that one of them computes, in the libraries' usual kernels
    gpu_chunk_rows: int = 256  # at least: a kernel over long rows has a program for each, and two fit on a processor
    meta_is_gpu: bool = True  # meta tensors stand for a GPU's, unless a plan for the CPU was asked for
    fewest_chunks: int = 4  # fewer would save too little memory to pay for reading the weight again
    most_chunks: int = 32  # each costs its launches
    chunked_widening: int = 6  # a feed-forward layer widens less than this, and its result is worth keeping
    small_share: int = 16  # a value that is this many times smaller than a chunked product may be held whole
    loss_candidates: int = 32  # scalars tried as the loss for early gradients; each try walks the graph

    # Implicit matrices, which kernels compute a block at a time
    implicit_depth: int = 256  # the inner dimension of a product that makes one, and the width of one that consumes it
    implicit_side: int = 128  # fewer rows or columns make too few blocks
    implicit_elements: int = 1 << 18  # a smaller matrix stays in the cache, and the library needs no build
    implicit_widening: int = 5  # each side over that depth. With less, a second product costs more than memory
    tensor_core_widening: int = 2  # the same for halves on a GPU
    unbatched_widening: int = 3  # times either, for a lone matrix: a feed-forward layer is the library's
    classifier_depth: int = 32  # on a CPU a deeper one is quicker in chunks, which compute no product twice
    gpu_classifier_depth: int = 64  # the same on a GPU, for the dtypes whose products do not use its tensor cores
    accumulated_width: int = 256  # of all the products that consume one, in a GPU kernel

    # Loops
    fewest_rounds: int = 16  # a shorter loop stays written out, and fuses across its rounds
    fewest_stacked_rounds: int = 48  # the same if each round has tensors of its own, which rolling has to copy
    loop_weight_elements: int = 1 << 15  # a product with a larger matrix is the library's, in a loop on the host
    folded_rows: int = 16  # of a block that leaves partial sums in each round
    replayed_state_bytes: int = 1 << 14  # a smaller state is saved in every round
    replayed_state_ratio: int = 3  # and so is one that is not this many times what a round reads and writes
    replayed_history_bytes: int = 128 << 20  # and so are fewer of a stencil's, in all
    stacked_weight_bytes: float = 1 << 14  # layers with larger weights of their own are not worth copying them
    tuned_rounds: int = 256  # kernels around a loop are tiled for this length, so that all lengths share them

    # Writes into part of a tensor
    in_place_bytes: int = 1 << 18  # a smaller tensor is rewritten by a fused kernel in the time of one launch
    in_place_share: int = 4  # a write of more than a quarter costs about as much as a whole new tensor
    in_place_chain: int = 4  # so few writes into an intermediate fuse into its readers for nothing

    # Updates of whole inputs, and many small launches
    held_for_update: int = 2  # times its own bytes, in a temporary that an update keeps alive: a float32 gradient
    batched_bytes: int = 2 << 20  # a larger kernel takes longer than its launch, and keeps all threads busy alone
    fewest_batched: int = 6  # fewer launches are not worth a build of their own

    # Recomputing a value in each reader
    inlined_ops: int = 64  # more would make each reader slower than a store and a load
    inlined_ops_of_large_value: int = 240  # a value much larger than what it reads is worth more work
    large_value_ratio: float = 4  # what "much larger" is, in bytes
    reread_ratio: float = 2.25  # a store and a load move 2 values' bytes, so inlining may read a little over that
    trivial_ops: int = 4  # so little work on a small value is repeated, whatever it reads
    launch_elements: int = 1 << 16  # fewer take less time than a launch
    repeated_reads: int = 8  # a costly element that a reader needs this often is stored
    repeated_gathers: int = 2  # the same for a gather, out of whose loop nothing can be hoisted
    nested_divisions: int = 4  # in coordinates; each multiplies the length of an address
    shifted_work: int = 64  # cheap ops that an element may cost again for its other shifts: a store and a load
    shifted_work_in_scans: int = 8  # the same beside a short scan, whose row is on chip already
    concat_operands: int = 32  # no kernel should choose among more for each element

    # Cutting a value into pieces
    components: int = 4  # an innermost axis this short would leave vectors nearly empty, so it is unrolled
    matrix_elements: int = 16  # and so are the rows of a matrix this small
    far_stride: int = 64  # a reduction that reads components this far apart gains nothing from unrolling them
    widest_sliver: int = 4  # a border this thin is selected, since a piece of its own would fuse with nothing
    sliver_share: int = 8  # if its axis is this many times as long
    most_slivers: int = 4  # two at each end, as in the gradient of reflected padding
    sliver_ops: int = 24  # and it takes no more than this, which every element pays
    most_pieces: int = 32  # of one value; each is one more store to fuse
    parting_sweeps: int = 6  # each takes apart the neighbours of the pieces that the last one did
    alignment_sweeps: int = 4  # over all pieces, to factor their axes alike; two nearly always settle it

    # Fusion
    kernel_ops: int = 1200  # counted before common subexpressions merge; larger kernels spill registers
    kernel_pieces: int = 64  # an unrolled loop has more, and then gives equal kernels that share a build
    kernel_reads: int = 24  # buffers; each takes an address in registers
    reduced_axis_sets: int = 3  # each needs accumulators of its own
    axis_roles: int = 4  # each is a level of the loop nest
    outer_inner_extent: int = 64  # of the reduced axes other than the longest, which the back ends unroll
    shortest_shuffled_axis: int = 8  # in a row that is read at other positions, this axis has to fill a vector
    adjacent_rows: int = 16  # taken together when rows are what is contiguous, to fill a vector
    short_run: int = 32  # adjacent elements; a row made of such runs uses only a few of the cache's sets
    cached_elements: int = 1 << 17  # a smaller tensor stays in the cache whole, in whatever order it is read
    small_kernel_bytes: int = 1 << 18  # so small a kernel joins any other that touches one of its buffers
    shared_share: int = 64  # a larger one must share this part of its bytes, or one loop order would suit neither
    widely_shared: int = 16  # pieces that each touch one element of a buffer; joining them all makes slow builds
    large_result_bytes: int = 1 << 20  # under a memory budget, one such result at a time is worth a second read
    held_bytes: int = 6 << 20  # that a join may keep alive across a library call without saving as much
    # These three keep the search linear when many kernels touch one buffer.
    near_siblings: int = 6
    near_producers: int = 32
    longest_detour: int = 256

    @property
    def has_budget(self) -> bool:
        return self.memory_budget is not None and self.memory_budget < 1

    def is_gpu(self, device: torch.device) -> bool:
        return device.type == "cuda" or (device.type == "meta" and self.meta_is_gpu)

    def with_budget(self, share: float | None, *, insists: bool = True) -> Policy:
        return replace(self, memory_budget=share, insists_on_budget=insists)


DEFAULT = Policy()
