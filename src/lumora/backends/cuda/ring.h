/* The ring: shared memory that a producer warp fills with bulk copies, ahead of the workers.
 *
 * One ring serves every tile of a launch. So the weights of the next kernels arrive while the
 * workers finish this one, or wait for other blocks. The producer posts transfers of any size, and
 * the workers receive them in the same order, and release them. gpu/hardware.py has the sizes too.
 *
 *   0        RESERVED_BYTES   RING_START                        RING_END          BLOCK_BYTES
 *   | the plan | local buffers | transfers (a circular buffer)  | ProducerMemory |
 *
 * A kernel with more local buffers borrows the start of the ring, and returns it after each tile.
 */
#pragma once

enum {
  BLOCK_BYTES = 227 << 10,
  RING_START = RESERVED_BYTES + (16 << 10), /* `UNBORROWED_BYTES` in gpu/hardware.py. */
  RING_END = BLOCK_BYTES - (5 << 10),       /* `PRODUCER_BYTES` there. */
  SLOTS = 32,          /* The most transfers that are posted and not yet released. */
  ALIGNMENT = 1024,    /* The swizzle's period. */
  LAP = 1 << 18,       /* A position in the ring is its offset, plus this for each lap so far. */
  MAPS_PER_BLOCK = 32, /* Tensor maps in device memory, which are used in turn. */
};

/* What the producer keeps between tiles. Counts are over the whole launch. */
struct alignas(16) RingState {
  u32 max_in_flight; /* Bytes of weights. More would only delay the workers' own loads. */
  u32 posted, released, landed, bytes;
  u32 head;                   /* The position after the last transfer. */
  u32 oldest;                 /* That of the first one that is not released. */
  u32 floor;                  /* Where this tile's local buffers end. */
  u32 lent_floor, lent_until; /* Where those of earlier tiles do, until this many are released. */
};

struct ProducerMemory {
  TensorMap draft;
  u64 window[WINDOW];
  u64 landed[SLOTS], released[SLOTS]; /* Barriers. */
  u32 positions[SLOTS], bytes_before[SLOTS];
  RingState state;
  u32 ends_loop; /* Set by the workers at a TEST step: whether the loop ends. */
};
static_assert(sizeof(ProducerMemory) <= BLOCK_BYTES - RING_END);

DEVICE ProducerMemory &producer_memory() { return *(ProducerMemory *)(shared_memory() + RING_END); }
DEVICE void await_slot(u64 *barriers, u32 number) {
  await_phase(barriers + number % SLOTS, number / SLOTS % 2);
}

/* ---- The workers' side. `count` is how many transfers they have received. */

DEVICE u32 receive_next(u32 &count) {
  await_slot(producer_memory().landed, count);
  return count++ % SLOTS;
}

DEVICE void release_slot(u32 slot) {
  warp_barrier();
  if (thread_number() % WARP == 0) arrive(producer_memory().released + slot);
}

/* A buffer of a kernel. Each time that it is received, it is somewhere else in the ring. */
template <class T> struct Received {
  u32 &count;
  u32 slot = SLOTS, previous_slot = SLOTS;
  T *start = nullptr;
  template <class Index> MEMBER T *operator+(Index offset) const { return start + offset; }
};

template <class T> DEVICE void receive(Received<T> &x) {
  x.previous_slot = x.slot;
  x.slot = receive_next(x.count);
  x.start = (T *)(shared_memory() + (producer_memory().positions[x.slot] & (LAP - ALIGNMENT)));
}

/* Tensor cores and bulk copies both use the async proxy. Ordinary loads need a proxy fence. */
template <bool WAS_LOADED, class T> DEVICE void release(Received<T> &x) {
  if (WAS_LOADED) publish_to_products();
  if (x.slot < SLOTS) release_slot(x.slot);
  x.slot = SLOTS;
}

/* For a product that runs on into the next iteration, and so frees its operands only then. */
template <class T> DEVICE void release_previous(Received<T> &x) {
  if (x.previous_slot < SLOTS) release_slot(x.previous_slot);
}

/* ---- Ping-pong: two warpgroups take turns, so that one's MMAs overlap the other's arithmetic. */

DEVICE i32 own_group() { return thread_number() / (THREADS / 2); }
DEVICE void take_turn() { wait_at(FIRST_TURN + own_group(), THREADS); }
DEVICE void pass_turn() { arrive_at(SECOND_TURN - own_group(), THREADS); }
DEVICE void begin_turns() { if (uniform(own_group())) pass_turn(); }
DEVICE void end_turns() {
  if (!uniform(own_group())) take_turn();
  barrier(); /* Or the second group might pass a turn of the next tile before this one is taken. */
}

/* ---- The producer's side. All is inlined: the assembler cannot give a callee its registers. */

/* What a kernel's `describe` calls, with the whole warp. */
struct TensorMaps {
  TensorMap *maps; /* Those of the running kernel. */

  /* For a dense tensor of these sizes, the innermost first. */
  template <u32 MAP, u32 ROWS>
  MEMBER void describe(const u16 *address, u32 columns, u32 between, u32 rows, u32 before) const {
    const Tensor tensor = {address, {columns, between, rows, before}, ROWS};
    write_tensor_map(maps + MAP, &producer_memory().draft, tensor, raw_thread_number() % WARP);
  }
};

/* One thread has this for a tile, with the state in its registers: while tensor cores run, a load
 * from shared memory takes so long that a few in a row would starve them. */
struct Ring : RingState {
  TensorMap *maps;

  MEMBER explicit Ring(TensorMap *maps) : RingState(producer_memory().state), maps(maps) {}
  MEMBER ~Ring() { producer_memory().state = *this; }

  MEMBER void await_release() {
    const u32 next = producer_memory().positions[(released + 1) % SLOTS];
    await_slot(producer_memory().released, released++);
    oldest = next;
    if (released == lent_until) lent_floor = 0;
    if (i32(landed - released) < 0) landed = released;
  }

  /* Waits until no more than `limit` bytes are on their way. */
  MEMBER void await_landings(u32 limit) {
    ProducerMemory &memory = producer_memory();
    UNROLL(1) while (landed != posted && bytes - memory.bytes_before[landed % SLOTS] > limit)
      await_slot(memory.landed, landed++);
  }

  /* The tile will hold up to `needed` bytes at once, so they must fit beside what is lent. */
  MEMBER void begin_tile(u32 locals_end, u32 needed) {
    floor = locals_end;
    UNROLL(1) while (lent_floor + needed > RING_END) await_release();
  }

  struct Posted {
    char *to;
    u64 *landed;
  };

  /* Finds `room` for a transfer of `size` bytes. */
  MEMBER Posted post(u32 room, u32 size) {
    ProducerMemory &memory = producer_memory();
    u32 position;
    UNROLL(1) for (;; await_release()) {
      const u32 lowest = larger(floor, lent_floor), offset = larger(head % LAP, lowest);
      position = head - head % LAP + (offset + room <= RING_END ? offset : LAP + lowest);
      if (posted == released) oldest = position;
      if (posted - released < SLOTS && position + room - oldest <= LAP) break;
    }
    const u32 slot = posted++ % SLOTS;
    memory.positions[slot] = position, memory.bytes_before[slot] = bytes;
    head = position + room, bytes += size;
    arrive_expecting(memory.landed + slot, size);
    return {shared_memory() + position % LAP, memory.landed + slot};
  }

  /* An empty transfer, which the workers release once they have come this far. */
  MEMBER void post_marker() { post(0, 0); }

  MEMBER void lend_until_here() {
    post_marker();
    lent_floor = larger(lent_floor, floor), lent_until = posted;
  }

  /* ---- What a kernel's `produce` calls. */

  /* `rows` of `length` elements, `stride` apart. In the ring they are `PITCH` apart. */
  template <u32 ROOM, u32 PITCH, class T>
  MEMBER void copy_rows(const T *source, u32 rows, u32 length, i64 stride) {
    await_landings(max_in_flight);
    auto [to, barrier] = post(ROOM, rows * length * sizeof(T));
    UNROLL(1) for (; rows; rows--, to += PITCH * sizeof(T), source += stride)
      copy_bytes(to, source, length * sizeof(T), barrier);
  }

  /* `PANELS` boxes of `ROWS` x `PANEL_WIDTH` half floats, side by side in the tensor. */
  template <u32 MAP, u32 ROWS, u32 PANELS>
  MEMBER void copy_tensor(i32 column, i32 between, i32 row, i32 before) {
    constexpr u32 PANEL_BYTES = 2 * PANEL_WIDTH * ROWS;
    auto [to, barrier] = post(PANELS * PANEL_BYTES, PANELS * PANEL_BYTES);
    UNROLL(4) for (i32 i = 0; i < PANELS; i++, to += PANEL_BYTES, column += PANEL_WIDTH)
      copy_box(to, maps + MAP, {column, between, row, before}, barrier);
  }
};
