// The CPU kernel as an MLX primitive. Like any of MLX's own, it is lazy, runs on the stream's thread, can be
// traced by mx.compile, and writes straight into its outputs.

#include <cstring>
#include <stdexcept>
#include <string>

#include "mlx/backend/cpu/encoder.h"
#include "mlx/primitives.h"
#include "operand.h"

namespace mx = mlx::core;

namespace {

constexpr int MOST_OPERANDS = 3;
constexpr int ABSENT = -1;

// cpu.py declares the same fields. The primitive's inputs are the operands and then the constants, and
// `weight` and `tables` give each operand's places among them. The sines follow the cosines.
struct Plan {
  void (*kernel)(const Operand*);
  int operands, constants;
  int weight[MOST_OPERANDS], tables[MOST_OPERANDS];
  float eps;
  bool prefill;
};

class Prepare : public mx::Primitive {
 public:
  Prepare(mx::Stream stream, const Plan& plan) : mx::Primitive(stream), plan_(plan) {}

  const char* name() const override { return "QsabenchPrepare"; }

  void eval_cpu(const std::vector<mx::array>& inputs, std::vector<mx::array>& outputs) override {
    std::array<Operand, MOST_OPERANDS> work = {};
    for (int i = 0; i < plan_.operands; ++i) {
      const mx::array& x = inputs[i];
      outputs[i].set_data(mx::allocator::malloc(outputs[i].nbytes()));
      const int weight = plan_.weight[i], tables = plan_.tables[i];
      work[i] = {
          .in = x.data<char>(),
          .out = outputs[i].data<char>(),
          .weight = weight == ABSENT ? nullptr : inputs[weight].data<char>(),
          .cos = tables == ABSENT ? nullptr : inputs[tables].data<float>(),
          .sin = tables == ABSENT ? nullptr : inputs[tables + 1].data<float>(),
          .tokens = x.shape(0),
          .heads = x.shape(1),
          .token_stride = x.strides()[0],
          .head_stride = x.strides()[1],
          .channel_stride = x.strides()[2],
          .eps = plan_.eps,
      };
    }
    // MLX keeps the buffers alive until the stream has run this.
    const size_t row_bytes = inputs[0].shape(2) * inputs[0].itemsize();
    mx::cpu::get_command_encoder(stream()).dispatch([work, row_bytes, plan = plan_] {
      for (int i = 0; i < plan.operands; ++i) {
        // All bits set is a NaN in every float type.
        if (plan.prefill) std::memset(work[i].out, 0xff, work[i].tokens * work[i].heads * row_bytes);
        plan.kernel(&work[i]);
      }
    });
  }

  void eval_gpu(const std::vector<mx::array>&, std::vector<mx::array>&) override {
    throw std::runtime_error("The CPU kernel of the preparation cannot run on a GPU.");
  }

 private:
  Plan plan_;
};

}  // namespace

// Replaces each operand among `arrays` with its unevaluated output. Returns an error's text, or null.
extern "C" const char* add_to_graph(const Plan* plan, mx::array* const* arrays) {
  try {
    std::vector<mx::array> inputs;
    std::vector<mx::Shape> shapes;
    for (int i = 0; i < plan->operands + plan->constants; ++i) inputs.push_back(*arrays[i]);
    for (int i = 0; i < plan->operands; ++i) {
      shapes.push_back({1, inputs[i].shape(1), inputs[i].shape(0), inputs[i].shape(2)});
    }
    const std::vector<mx::Dtype> dtypes(plan->operands, inputs[0].dtype());
    const auto primitive = std::make_shared<Prepare>(mx::default_stream(mx::Device::cpu), *plan);
    const auto outputs = mx::array::make_arrays(std::move(shapes), dtypes, primitive, inputs);
    for (int i = 0; i < plan->operands; ++i) *arrays[i] = outputs[i];
    return nullptr;
  } catch (const std::exception& error) {
    static thread_local std::string message;
    message = error.what();
    return message.c_str();
  }
}
