// The score warps of prefill's attention: from queries and rows to weights.
#pragma once

#include "attention/prefill_layout.cuh"

namespace glm::attention::prefill {

// Weights may grow to 2^this before the sums are rescaled, which is then rare. Half precision
// ends at 2^16.
inline constexpr float kHeadroom = 14;

// The score warps' running softmax. A head's peak counts the keys' scales, which are part of their
// weights, and lags behind the true one by up to kHeadroom.
template <bool kFp8, typename Products>
class Scorer {
 public:
  __device__ __forceinline__ Scorer(const PrefillAttentionParams& p, Shared<kFp8>& shared, int warp,
                                    int lane)
      : p_(p), shared_(shared), warp_(warp), lane_(lane) {}

  __device__ __forceinline__ void AttendAll() {
    CopyQueries(blockIdx.x);
#pragma unroll 1
    for (int index = blockIdx.x; index < CountRuns(p_); index += gridDim.x) {
      const Run run(p_, index);
      Start(run);
#pragma unroll 1
      for (int tile = 0; tile < run.tiles; ++tile) {
        Score(run, tile);
        KeepPeaks();
        Weigh();
        if (kPublishAt == 0 || tile == run.tiles - 1) Publish();
      }
      // The barrier in KeepPeaks() came after every warp's last use of the queries.
      if (index + gridDim.x < CountRuns(p_)) CopyQueries(index + gridDim.x);
      Finish(run);
    }
  }

 private:
  static constexpr int kPublishAt = kFp8 ? Products::kPublishAt : 0;
  static constexpr int kBarrier = 1, kGroup = kScoreWarps * 32;

  __device__ __forceinline__ int Thread() const { return warp_ * 32 + lane_; }
  __device__ __forceinline__ static void Sync() { NamedBarrierSync(kBarrier, kGroup); }

  // A warp takes 16 heads. A missing head gets zeros.
  __device__ __forceinline__ void CopyQueries(int index) {
    const Run run(p_, index);
    if (run.tiles == 0) return;
    const int own_row = HeadRow(p_, run.unit, warp_ * 16 + lane_ % 16);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int head = i * 4 + lane_ / 8, row = __shfl_sync(kAllLanes, own_row, head);
      const Bf16* from = p_.queries + size_t(max(row, 0)) * kKeyWidth + lane_ % 8 * 8;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        CopyAsync16(shared_.queries[panel].At(warp_ * 16 + head, lane_ % 8), from + panel * 64,
                    row >= 0);
      }
    }
    CommitCopies();
  }

  __device__ __forceinline__ void Start(const Run& run) {
    scale_ = p_.scale * 1.4426950408889634f * p_.query_scales[run.token];
#pragma unroll
    for (int i = 0; i < 16; ++i) peaks_[i] = kLogZero, totals_[i] = 0;
    if (Thread() < kUnitHeads) shared_.peaks[Thread()] = kLogZero;
    WaitForCopies<0>();
    if (kFp8 && run.tiles) {
      __syncwarp();
      ConvertQueries();
    }
    FenceSharedForBulk();
    Sync();
  }

  // Puts the latent part in half precision, ordered as ldmatrix orders codes. The scale's power of
  // two goes into the queries, exactly, and brings them into range.
  __device__ __forceinline__ void ConvertQueries() {
    const uint32_t exponent = max(__float_as_uint(scale_) >> 23, 1u);
    scale_ /= __uint_as_float(exponent << 23);
    auto scaled = [&](uint32_t word) {
      return AsBits(__hmul2(AsPair(word), AsPair(exponent * 0x00800080u)));
    };
    auto half = [&](uint32_t word) {
      const float2 pair = UnpackBf16(scaled(word));
      return PackOperands<true>(pair.x, pair.y);
    };
#pragma unroll 1
    for (int chunk = lane_ / 16 * 2; chunk < 8; chunk += 4) {
      const int head = warp_ * 16 + lane_ % 16;
      uint4 copied[kPanels][2];
#pragma unroll
      for (int i = 0; i < 2 * kPanels; ++i) {
        copied[i / 2][i % 2] = *shared_.queries[i / 2].At(head, chunk + i % 2);
      }
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const uint4 a = copied[panel][0], b = copied[panel][1];
        uint4* first = shared_.queries[panel].At(head, chunk);
        uint4* second = shared_.queries[panel].At(head, chunk + 1);
        if (panel < kPanels - 1) {
          *first = {half(a.x), half(a.z), half(b.x), half(b.z)};
          *second = {half(a.y), half(a.w), half(b.y), half(b.w)};
        } else {
          *first = {scaled(a.x), scaled(a.y), scaled(a.z), scaled(a.w)};
          *second = {scaled(b.x), scaled(b.y), scaled(b.z), scaled(b.w)};
        }
      }
    }
  }

  __device__ __forceinline__ void Score(const Run& run, int tile) {
    const int key = warp_ * 16 + lane_ / 4;
    const int rows[2] = {run.Row(p_, tile * kTileKeys + key),
                         run.Row(p_, tile * kTileKeys + key + 8)};
    WaitForPhase(shared_.landed + stage_.at, stage_.lap);
    const auto& keys = shared_.tiles[stage_.at];
    stage_.Advance();

    // The scales are powers of two. That of an empty row is zero.
    int exponents[2] = {};
    KeyReader<kFp8> reader = {keys[warp_ * 16 + lane_ % 16] + lane_ / 16 * 16};
    if constexpr (kFp8) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        exponents[i] = max((Load<int>(keys[key + 8 * i] + kLatent) >> 23) - 127, -60);
        reader.inverse_scales[i] = 0x00800080u * (127 - exponents[i]);
      }
    }
    Products::ScoreKeys(logits_, reader, shared_.queries, [&](int panels) {
      if (panels == kPublishAt && tile > 0) Publish();
    });

    auto power = [](int exponent) { return __int_as_float((127 + exponent) << 23); };
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const int half = i / 2 % 2;
      const bool real = unsigned(rows[half]) < unsigned(p_.latents.rows);
      const float offset = real ? exponents[half] : -INFINITY;
      logits_[i] = logits_[i] * (scale_ * power(exponents[half])) + offset;
      inverse_scales_[half] = power(-exponents[half]);
    }
  }

  // Takes the next slot. Brings all peaks up to date if a logit passes its own by over kHeadroom.
  __device__ __forceinline__ void KeepPeaks() {
    float largest[16];
    bool passes[2] = {};
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      largest[i] = fmaxf(logits_[i / 2 * 4 + i % 2], logits_[i / 2 * 4 + i % 2 + 2]);
      passes[i % 2] |= largest[i] - peaks_[i] > kHeadroom;
    }
    WaitForPhase(shared_.consumed + slot_.at, slot_.lap ^ 1);
    const bool rescales = NamedBarrierAny(kBarrier, kGroup, passes[0] || passes[1]);
    if (Thread() == 0) shared_.rescales[slot_.at] = rescales;
    if (!rescales) return;

    const float of_tile = ReduceOverKeys(largest, [](float a, float b) { return fmaxf(a, b); });
    if (Thread() < kUnitHeads) {
      const float old_peak = shared_.peaks[Thread()], peak = fmaxf(old_peak, of_tile);
      shared_.peaks[Thread()] = peak;
      shared_.factors[slot_.at][Thread()] = Exp2(old_peak - peak);
    }
    Sync();
#pragma unroll
    for (int i = 0; i < 16; i += 2) {
      const float2 peak = PairOf(shared_.peaks, 2 * i, lane_);
      const float2 decay = PairOf(shared_.factors[slot_.at], 2 * i, lane_);
      peaks_[i] = peak.x, peaks_[i + 1] = peak.y;
      totals_[i] *= decay.x, totals_[i + 1] *= decay.y;
    }
  }

  __device__ __forceinline__ void Weigh() {
    Panel& weights = shared_.messages[slot_.at].weights;
#pragma unroll
    for (int first = 0; first < 32; first += 8) {
      uint32_t pairs[4];
#pragma unroll
      for (int i = first; i < first + 8; i += 2) {
        const int head = i / 4 * 2;
        const float low = Exp2(logits_[i] - peaks_[head]);
        const float high = Exp2(logits_[i + 1] - peaks_[head + 1]);
        totals_[head] += low * inverse_scales_[i / 2 % 2];
        totals_[head + 1] += high * inverse_scales_[i / 2 % 2];
        pairs[i / 2 % 4] = PackOperands<kFp8>(low, high);
      }
      StoreMatrices(weights.At(warp_ * 16 + lane_ % 16, first / 4 + lane_ / 16), pairs);
    }
  }

  // Tells the value warps what to divide each head by, and where it goes.
  __device__ __forceinline__ void Finish(const Run& run) {
    WaitForPhase(shared_.consumed + slot_.at, slot_.lap ^ 1);
    const float total = ReduceOverKeys(totals_, [](float a, float b) { return a + b; });
    if (const int head = Thread(); head < kUnitHeads) {
      const int row = HeadRow(p_, run.unit, head);
      Bf16* target = row < 0 ? nullptr : p_.outputs + size_t(row) * kLatent;
      if (run.split >= 0 && row >= 0) {
        const int at =
            ((run.unit - WholeUnits(p_)) * kUnitHeads + head) * p_.partials.splits + run.split;
        target = p_.partials.outputs + size_t(at) * kLatent;
        p_.partials.log_sums[at] = total == 0 ? kLogZero : shared_.peaks[head] + __log2f(total);
      }
      shared_.messages[slot_.at].heads.targets[head] = target;
      shared_.factors[slot_.at][head] = total == 0 ? 0 : __fdividef(1, total);
    }
    Publish();
  }

  // Thread h gets the result for head h. The slot serves as scratch.
  template <typename Combine>
  __device__ __forceinline__ float ReduceOverKeys(float (&values)[16], Combine combine) {
    // Each step leaves a lane half of its heads, and at the end heads 2 lane and 2 lane + 1.
#pragma unroll
    for (int step = 0; step < 3; ++step) {
      const int count = 8 >> step;
      const bool upper = lane_ & 2 * count;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (i >= count) break;
        const float low = values[i], high = values[i + count];
        values[i] =
            combine(upper ? high : low, __shfl_xor_sync(kAllLanes, upper ? low : high, 2 * count));
      }
    }
    auto& by_warp = shared_.messages[slot_.at].heads.by_warp;
    Store(by_warp[warp_] + 2 * lane_, float2{values[0], values[1]});
    Sync();
    const int head = Thread() % kUnitHeads;
    return combine(combine(by_warp[0][head], by_warp[1][head]),
                   combine(by_warp[2][head], by_warp[3][head]));
  }

  __device__ __forceinline__ void Publish() {
    Arrive(shared_.published + slot_.at);
    slot_.Advance();
  }

  const PrefillAttentionParams& p_;
  Shared<kFp8>& shared_;
  const int warp_, lane_;
  RingPlace<Shared<kFp8>::kStages> stage_;
  RingPlace<Shared<kFp8>::kSlots> slot_;
  float scale_, logits_[32], inverse_scales_[2], peaks_[16], totals_[16];
};

}  // namespace glm::attention::prefill
