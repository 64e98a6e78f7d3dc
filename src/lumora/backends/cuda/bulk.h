/* Hopper's instructions for a producer warp: bulk copies, and the barriers that await them.
 * emulator.h has a version of each for the host. */
#pragma once

/* The warps after the workers are the producer's group. Only its first warp has work. */
DEVICE i32 raw_thread_number() { return SPECIAL("%%tid.x"); }
DEVICE void warp_barrier() { __syncwarp(); }

/* True in one thread of a warp. Any other test would make the assembler loop over the threads. */
DEVICE bool is_elected() {
  u32 is;
  asm volatile("{ .reg .pred p; elect.sync _|p, ~0; selp.u32 %0, 1, 0, p; }" : "=r"(is));
  return is;
}

/* A launch gives all three groups 168 registers a thread. These move 112 of them to the workers. */
DEVICE void give_up_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 56;"); }
DEVICE void claim_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 224;"); }

/* ---- mbarriers. A phase ends once every thread and every expected byte has arrived. */

DEVICE void init_phases(u64 *at, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;"
               :: "r"(shared_address(at)), "r"(arrivals) : "memory");
}

DEVICE void arrive(u64 *at) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(at)) : "memory");
}

DEVICE void arrive_expecting(u64 *at, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               :: "r"(shared_address(at)), "r"(bytes) : "memory");
}

/* Waits for the end of the latest phase of this parity. */
DEVICE void await_phase(u64 *at, u32 parity) {
  asm volatile("{ .reg .pred ended;\n"
               "again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
               "@!ended bra.uni again; }"
               :: "r"(shared_address(at)), "r"(parity) : "memory");
}

/* ---- Bulk copies (TMA). They use the async proxy, which this fence orders with the rest. */

DEVICE void order_with_bulk_copies() { asm volatile("fence.proxy.async;" ::: "memory"); }

/* For weights, which are read once and so should not push other data out of L2. */
DEVICE void copy_bytes(void *to, const void *source, u32 bytes, u64 *landed) {
  asm volatile("{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;\n"
               "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1], %2, [%3], policy; }"
               :: "r"(shared_address(to)), "l"(source), "r"(bytes), "r"(shared_address(landed))
               : "memory");
}

/* What lies outside the tensor arrives as zeros. */
DEVICE void copy_box(void *to, const TensorMap *map, Vec<i32, TENSOR_RANK> origin, u64 *landed) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.tile.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%3, %4, %5, %6}], [%2];"
               :: "r"(shared_address(to)), "l"(map), "r"(shared_address(landed)),
                  "r"(origin[0]), "r"(origin[1]), "r"(origin[2]), "r"(origin[3]) : "memory");
}

/* Called by a whole warp. A map's format is opaque, so it is set field by field in `draft`. */
DEVICE void write_tensor_map(TensorMap *map, TensorMap *draft, const Tensor &tensor, i32 lane) {
  const u32 at = shared_address(draft);
  draft->words[lane] = 0;
  warp_barrier();
#define SET(field, bits, value, ...) \
  asm volatile("tensormap.replace.tile." field ".shared::cta.b1024.b" #bits " [%0], " value ";" \
               :: "r"(at), __VA_ARGS__ : "memory")
#define SET_DIMENSION(n, box) \
  SET("global_dim", 32, #n ", %1", "r"(tensor.sizes[n])); \
  SET("box_dim", 32, #n ", %1", "r"(box)); \
  SET("element_stride", 32, #n ", %1", "r"(1))
  if (!lane) {
    SET("global_address", 64, "%1", "l"(tensor.address));
    SET("rank", 32, "%1", "n"(TENSOR_RANK - 1));
    SET_DIMENSION(0, i32(PANEL_WIDTH));
    SET_DIMENSION(1, 1);
    SET_DIMENSION(2, tensor.box_rows);
    SET_DIMENSION(3, 1);
    const u64 row = 2 * u64(tensor.sizes[0]), plane = row * tensor.sizes[1];
    SET("global_stride", 64, "0, %1", "l"(row));
    SET("global_stride", 64, "1, %1", "l"(plane));
    SET("global_stride", 64, "2, %1", "l"(plane * tensor.sizes[2]));
    SET("elemtype", 32, "%1", "n"(1));          /* 16-bit integers. */
    SET("interleave_layout", 32, "%1", "n"(0)); /* None. */
    SET("swizzle_mode", 32, "%1", "n"(3));      /* Rows of 128 bytes. */
    SET("fill_mode", 32, "%1", "n"(0));         /* Zeros. */
  }
  warp_barrier();
  /* Without the empty group, some versions of the assembler let a copy overtake the fence. */
  asm volatile("tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu"
               ".sync.aligned [%0], [%1], 128;\n"
               "fence.proxy.tensormap::generic.acquire.gpu [%0], 128;\n"
               "cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;"
               :: "l"(map), "r"(at) : "memory");
}
