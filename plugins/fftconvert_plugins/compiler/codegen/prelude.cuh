// Header-free, so that NVRTC needs no include path and compiles quickly.
#define INLINE static __device__ __forceinline__

struct half_t { unsigned short bits; };
struct bfloat_t { unsigned short bits; };
template <class T> struct alignas(2 * sizeof(T)) pair_t { T x, y; };

#ifdef __CUDA_ARCH__
extern __shared__ __align__(16) float tile[];
INLINE float to_float(half_t v) { float f; asm("cvt.f32.f16 %0, %1;" : "=f"(f) : "h"(v.bits)); return f; }
INLINE void from_float(half_t& v, float f) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(v.bits) : "f"(f)); }
#endif

INLINE float to_float(float v) { return v; }
INLINE void from_float(float& v, float f) { v = f; }
INLINE float to_float(bfloat_t v) { return __uint_as_float((unsigned)v.bits << 16); }
INLINE void from_float(bfloat_t& v, float f) {
  const unsigned u = __float_as_uint(f);
  v.bits = f != f ? 0x7fc0 : (u + 0x7fff + (u >> 16 & 1)) >> 16;
}
INLINE float to_float(bool v) { return v; }
INLINE float to_float(int v) { return v; }
INLINE void from_float(bool& v, float f) { v = f != 0.0f; }
template <class T> INLINE float round_to(float f) { T v; from_float(v, f); return to_float(v); }

// The hardware's sine and cosine are accurate to 4e-7 on [-pi, pi]. 2 pi is split into three terms.
INLINE float reduce_angle(float x) {
  const float periods = rintf(x * 0.15915494f);
  return fmaf(periods, 6.8604980e-15f, fmaf(periods, 1.7484555e-7f, fmaf(periods, -6.2831855f, x)));
}
INLINE float fast_cos(float x) { return __cosf(reduce_angle(x)); }
INLINE float fast_sin(float x) {
  const float r = reduce_angle(x);  // Near zero, that absolute error is a large relative error.
  return fabsf(r) < 0.0625f ? fmaf(r * r, r * -0.16666667f, r) : __sinf(r);
}

template <class T> INLINE float load1(const T* p) { return to_float(*p); }
template <class T> INLINE void store1(T* p, float x) { from_float(*p, x); }
INLINE float2 load2(const float* p) { return *(const float2*)p; }
INLINE void store2(float* p, float x, float y) { *(float2*)p = make_float2(x, y); }
template <class T> INLINE float2 load2(const T* p) {
  const pair_t<T> v = *(const pair_t<T>*)p;
  return make_float2(to_float(v.x), to_float(v.y));
}
template <class T> INLINE void store2(T* p, float x, float y) {
  pair_t<T> v;
  from_float(v.x, x);
  from_float(v.y, y);
  *(pair_t<T>*)p = v;
}

// Streaming loads are evicted from L2 first, so that results stay cached for the next kernel.
template <class T> INLINE float load1_streaming(const T* p) { return load1(p); }
template <class T> INLINE float2 load2_streaming(const T* p) { return load2(p); }
#ifdef __CUDA_ARCH__
INLINE float load1_streaming(const float* p) {
  float v;
  asm("ld.global.cs.nc.f32 %0, [%1];" : "=f"(v) : "l"(p));
  return v;
}
INLINE float2 load2_streaming(const float* p) {
  float2 v;
  asm("ld.global.cs.nc.v2.f32 {%0, %1}, [%2];" : "=f"(v.x), "=f"(v.y) : "l"(p));
  return v;
}
#endif

// Indices are never negative where they are divided, and unsigned division is cheaper.
INLINE int quotient(int a, int b) { return (unsigned)a / (unsigned)b; }
INLINE int modulo(int a, int b) { return (unsigned)a % (unsigned)b; }
template <class A, class B> INLINE long long quotient(A a, B b) { return a / b; }
template <class A, class B> INLINE long long modulo(A a, B b) { return a % b; }

// The address in the tile for output that goes to `target`. Both are equal modulo 16 bytes.
template <class T> INLINE T* get_staging_address(T* target) {
  return (T*)((char*)tile + (unsigned long long)target % 16);
}

// Copies `count` staged elements to `target`, in aligned 16-byte chunks except at both ends.
template <int threads, class T> INLINE void flush_output(T* target, int count) {
  struct alignas(16) chunk_t { float parts[4]; };
  const T* source = get_staging_address(target);
  const int chunk_size = 16 / sizeof(T), t = threadIdx.x;
  const int unaligned = (chunk_size - (source - (T*)tile)) % chunk_size;
  const int head = unaligned < count ? unaligned : count, chunk_count = (count - head) / chunk_size;
  const int tail = head + chunk_count * chunk_size + t;
  if (t < head) target[t] = source[t];
  if (tail < count) target[tail] = source[tail];
#if __CUDA_ARCH__ >= 900
  // A bulk copy bypasses the load and store units, which limit these kernels.
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncthreads();
  if (t == 0 && chunk_count) {
    asm volatile(
        "{ .reg .u64 wide; .reg .u32 from; cvta.to.shared.u64 wide, %1; cvt.u32.u64 from, wide;"
        "cvta.to.global.u64 wide, %0; cp.async.bulk.global.shared::cta.bulk_group [wide], [from], %2; }"
        "cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;"
        :: "l"(target + head), "l"(source + head), "r"(16 * chunk_count) : "memory");
  }
#else
#pragma unroll 4
  for (int i = t; i < chunk_count; i += threads) ((chunk_t*)(target + head))[i] = ((const chunk_t*)(source + head))[i];
#endif
}
