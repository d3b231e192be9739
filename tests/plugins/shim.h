// Runs a generated kernel on the host. Each thread of a block is a coroutine that yields at a
// barrier, so a missing barrier shows as a wrong result in one of the two thread orders.
#include <ucontext.h>
extern "C" void* malloc(unsigned long);
extern "C" void free(void*);
extern "C" void* memset(void*, int, unsigned long);

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static
#define __log2f log2f
#define __logf logf
#define __expf expf
#define __sinf sinf
#define __cosf cosf
extern "C" float sqrtf(float), log2f(float), logf(float), log1pf(float), expf(float), exp2f(float),
    sinf(float), cosf(float), tanf(float), asinf(float), acosf(float), atanf(float), sinhf(float),
    coshf(float), tanhf(float), asinhf(float), erff(float), fabsf(float), floorf(float), ceilf(float),
    rintf(float), powf(float, float), fmaf(float, float, float);

struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
static float2 make_float2(float x, float y) { return {x, y}; }
template <class To, class From> static To bits(From v) { To t; __builtin_memcpy(&t, &v, sizeof t); return t; }
#define __uint_as_float bits<float, unsigned>
#define __float_as_uint bits<unsigned, float>
#define __float_as_int bits<int, float>

struct half_t;
static float to_float(half_t);
static void from_float(half_t&, float);

static struct { unsigned x, y; } threadIdx, blockIdx, gridDim;
static float* tile;
static int thread_count;
static ucontext_t scheduler, fibers[1024];
static bool finished[1024];
static unsigned long long* arguments;
static void __syncthreads() { swapcontext(&fibers[threadIdx.x], &scheduler); }

static int __syncthreads_or(int vote) {
  static int votes[1024];
  votes[threadIdx.x] = vote;
  __syncthreads();
  for (int t = 0; t < thread_count; ++t) vote |= votes[t];
  __syncthreads();
  return vote;
}

// Every thread of the block must make this call.
static float __shfl_xor_sync(unsigned, float value, int distance) {
  static float offered[1024];
  offered[threadIdx.x] = value;
  __syncthreads();
  value = offered[threadIdx.x ^ distance];
  __syncthreads();
  return value;
}

KERNEL

static float to_float(half_t v) { return bits<_Float16>(v); }
static void from_float(half_t& v, float f) { v = bits<half_t>((_Float16)f); }

template <class... T> static void call(void (*kernel)(T...)) {
  struct InOrder { InOrder(void (*k)(T...), T... values) { k(values...); } };
  int i = 0;
  InOrder{kernel, (T)arguments[i++]...};
}

static void fiber() {
  call(fftconvert_kernel);
  finished[threadIdx.x] = true;
}

// Returns nonzero if the threads of a block disagree on the number of barriers.
extern "C" int launch(int blocks, int threads, float* shared, int shared_bytes,
                      unsigned long long* values, int reverse) {
  const int stack = 1 << 19;
  char* stacks = (char*)malloc((unsigned long)threads * stack);
  int done = 0;
  tile = shared, thread_count = threads, gridDim.x = blocks, arguments = values;
  for (blockIdx.x = 0; blockIdx.x < blocks && done % threads == 0; ++blockIdx.x) {
    memset(tile, 0xff, shared_bytes);
    for (int t = 0; t < threads; ++t) {
      getcontext(&fibers[t]);
      fibers[t].uc_stack = {stacks + (long)t * stack, 0, stack};
      fibers[t].uc_link = &scheduler;
      finished[t] = false;
      makecontext(&fibers[t], fiber, 0);
    }
    for (done = 0; !done;)
      for (int t = 0; t < threads; ++t) {
        threadIdx.x = reverse ? threads - 1 - t : t;
        swapcontext(&scheduler, &fibers[threadIdx.x]);
        done += finished[threadIdx.x];
      }
  }
  free(stacks);
  return done % threads;
}
