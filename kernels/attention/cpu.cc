#include <algorithm>
#include <cmath>

#include "kernels/attention/attention.h"
#include "kernels/common/cpu/threads.h"
#include "kernels/fused_moe/cpu/waves.h"

namespace pmo::cpu {
namespace {

constexpr int kBlockQueries = 96;

Rows FloatRows(const float* data, int64_t stride) { return RowsOf(data, DType::kFloat32, stride); }

// Uninitialised rows for each thread, padded as products need.
class Buffer {
 public:
  Buffer(const Device& device, int64_t rows, int64_t width)
      : rows_(RoundUp(rows, kColumnUnit)), stride_(PaddedStride(DType::kFloat32, width)) {
    char* const data = device.Scratch<char>(ThreadCount() * rows_ * stride_ * sizeof(float) + kCacheLine);
    data_ = reinterpret_cast<float*>(data + -reinterpret_cast<uintptr_t>(data) % kCacheLine);
  }
  Rows Of(int thread) const { return FloatRows(data_, stride_).From(thread * rows_); }

 private:
  int64_t rows_, stride_;
  float* data_;
};

// Some queries of one head, and the run of keys that they see.
class Block {
 public:
  Block(const AttentionInputs& in, int64_t head_of_batch, int64_t token, void* workspace)
      : queries(std::min<int64_t>(kBlockQueries, in.tokens - token)),
        first_key(std::max<int64_t>(in.first_slot + token + 1 - in.window, 0)),
        keys(in.first_slot + token + queries - first_key),
        in_(in),
        head_(head_of_batch),
        token_(token),
        workspace_(workspace) {}

  // The block's rows of tensors that are shaped like the inputs and the result.
  Rows LikeQ(const float* q) const { return FloatRows(q, in_.width).From(head_ * in_.tokens + token_); }
  Rows LikeKeys(const float* k, int64_t width) const {
    return FloatRows(k, width).From(head_ / (in_.heads / in_.kv_heads) * in_.slots + first_key);
  }
  Rows LikeY(const float* y) const {
    return FloatRows(y, in_.heads * in_.value_width)
        .From(head_ / in_.heads * in_.tokens + token_, head_ % in_.heads * in_.value_width);
  }

  // to[query, key] = <left[query], right[key]>
  void Compare(Rows left, Rows right, int64_t width, Rows to) const {
    PMO_FOR_BEST_ISA(Multiply)(
        {left, queries, {right, Format::kPlain, width, keys, true}, 0, keys, to, false, workspace_});
  }

  // result[query] = sum over keys of shares[query, key] * right[key]
  void Mix(Rows shares, Rows right, int64_t width, Rows sums, Rows result) const {
    const Matrix matrix{right, Format::kPlain, keys, width, false};
    PMO_FOR_BEST_ISA(Multiply)({shares, queries, matrix, 0, width, sums, false, workspace_, result});
  }

  // totals[key] += sum over queries of shares[query, key] * right[query]
  void Spread(Rows shares, Rows right, int64_t width, Rows transposed, Rows totals) const {
    PMO_FOR_BEST_ISA(TransposeOperand)(shares, queries, keys, transposed);
    const Matrix matrix{right, Format::kPlain, queries, width, false};
    PMO_FOR_BEST_ISA(Multiply)({transposed, keys, matrix, 0, width, totals.From(first_key), true, workspace_});
  }

  void FindProbabilities(Rows to) const {
    Compare(LikeQ(in_.q), LikeKeys(in_.k, in_.width), in_.width, to);
    const float sink = in_.sinks ? in_.sinks[head_ % in_.heads] : -INFINITY;
    for (int query = 0; query < queries; ++query) {
      const int64_t end = keys - (queries - 1 - query);
      PMO_FOR_BEST_ISA(Softmax)(to.Row<float>(query), std::max<int64_t>(end - in_.window, 0), end, keys, sink);
    }
  }

  const int queries;
  const int64_t first_key;
  const int keys;

 private:
  const AttentionInputs& in_;
  int64_t head_, token_;  // the head is counted over the whole batch
  void* workspace_;
};

Buffer Workspaces(const Device& device) { return {device, kColumnUnit, kProductWorkspaceBytes / 4 / kColumnUnit}; }

}  // namespace

void Attention(const AttentionInputs& in, float* y, const Device& device) {
  const Buffer workspaces = Workspaces(device), scores(device, kBlockQueries, in.slots);
  const Buffer sums(device, kBlockQueries, in.value_width);
  const int64_t blocks = CeilDiv(in.tokens, kBlockQueries);
  ParallelFor(in.batch * in.heads * blocks, [&](int64_t task, int thread) {
    const Block block(in, task / blocks, task % blocks * kBlockQueries, workspaces.Of(thread).data);
    block.FindProbabilities(scores.Of(thread));
    block.Mix(scores.Of(thread), block.LikeKeys(in.v, in.value_width), in.value_width, sums.Of(thread), block.LikeY(y));
  });
}

// A task is a key head, so that its gradients are summed in one order.
void AttentionGrad(const AttentionInputs& in, const AttentionGradients& gradients, const Device& device) {
  const Buffer workspaces = Workspaces(device), scores(device, kBlockQueries, in.slots);
  const Buffer score_grads(device, kBlockQueries, in.slots), transposes(device, in.slots, kBlockQueries);
  const Buffer sums(device, kBlockQueries, in.width);
  const Buffer k_sums(device, in.slots, in.width), v_sums(device, in.slots, in.value_width);
  const int64_t group = in.heads / in.kv_heads;
  ParallelFor(in.batch * in.kv_heads, [&](int64_t kv_head, int thread) {
    const Rows shares = scores.Of(thread), grads = score_grads.Of(thread), transposed = transposes.Of(thread);
    const Rows k_totals = k_sums.Of(thread), v_totals = v_sums.Of(thread);
    for (const Rows totals : {k_totals, v_totals}) std::fill_n(totals.Row<float>(0), in.slots * totals.stride, 0.f);
    for (int64_t head = kv_head * group; head < (kv_head + 1) * group; ++head) {
      for (int64_t token = 0; token < in.tokens; token += kBlockQueries) {
        const Block block(in, head, token, workspaces.Of(thread).data);
        const Rows y_grad = block.LikeY(gradients.y_grad);
        block.FindProbabilities(shares);
        block.Spread(shares, y_grad, in.value_width, transposed, v_totals);
        block.Compare(y_grad, block.LikeKeys(in.v, in.value_width), in.value_width, grads);
        for (int query = 0; query < block.queries; ++query) {
          PMO_FOR_BEST_ISA(SoftmaxGrad)(shares.Row<float>(query), grads.Row<float>(query), block.keys);
        }
        block.Mix(grads, block.LikeKeys(in.k, in.width), in.width, sums.Of(thread), block.LikeQ(gradients.q));
        block.Spread(grads, block.LikeQ(in.q), in.width, transposed, k_totals);
      }
    }
    for (int64_t slot = 0, row = kv_head * in.slots; slot < in.slots; ++slot, ++row) {
      std::copy_n(k_totals.Row<float>(slot), in.width, gradients.k + row * in.width);
      std::copy_n(v_totals.Row<float>(slot), in.value_width, gradients.v + row * in.value_width);
    }
  });
}

}  // namespace pmo::cpu
