// float16 and bfloat16 kernels for testdev, which Paddle's CPU build mostly lacks. Each widens its tensors in host
// memory, calls the float32 CPU kernel and narrows the results, so the device holds the bytes that a GPU would.
#include <cstring>
#include <list>

#include "paddle/phi/backends/context_pool.h"
#include "paddle/phi/core/kernel_registry.h"
#include "paddle/phi/kernels/activation_grad_kernel.h"
#include "paddle/phi/kernels/activation_kernel.h"
#include "paddle/phi/kernels/adamw_kernel.h"
#include "paddle/phi/kernels/add_n_kernel.h"
#include "paddle/phi/kernels/addmm_kernel.h"
#include "paddle/phi/kernels/amp_kernel.h"
#include "paddle/phi/kernels/concat_grad_kernel.h"
#include "paddle/phi/kernels/cross_entropy_grad_kernel.h"
#include "paddle/phi/kernels/cross_entropy_kernel.h"
#include "paddle/phi/kernels/dot_grad_kernel.h"
#include "paddle/phi/kernels/dot_kernel.h"
#include "paddle/phi/kernels/elementwise_add_grad_kernel.h"
#include "paddle/phi/kernels/elementwise_add_kernel.h"
#include "paddle/phi/kernels/elementwise_divide_grad_kernel.h"
#include "paddle/phi/kernels/elementwise_divide_kernel.h"
#include "paddle/phi/kernels/elementwise_multiply_grad_kernel.h"
#include "paddle/phi/kernels/elementwise_multiply_kernel.h"
#include "paddle/phi/kernels/elementwise_subtract_kernel.h"
#include "paddle/phi/kernels/embedding_grad_kernel.h"
#include "paddle/phi/kernels/embedding_kernel.h"
#include "paddle/phi/kernels/expand_grad_kernel.h"
#include "paddle/phi/kernels/expand_kernel.h"
#include "paddle/phi/kernels/fill_kernel.h"
#include "paddle/phi/kernels/full_kernel.h"
#include "paddle/phi/kernels/gather_nd_grad_kernel.h"
#include "paddle/phi/kernels/gather_nd_kernel.h"
#include "paddle/phi/kernels/gelu_grad_kernel.h"
#include "paddle/phi/kernels/gelu_kernel.h"
#include "paddle/phi/kernels/index_add_kernel.h"
#include "paddle/phi/kernels/index_put_kernel.h"
#include "paddle/phi/kernels/layer_norm_grad_kernel.h"
#include "paddle/phi/kernels/layer_norm_kernel.h"
#include "paddle/phi/kernels/linear_v2_kernel.h"
#include "paddle/phi/kernels/matmul_grad_kernel.h"
#include "paddle/phi/kernels/matmul_kernel.h"
#include "paddle/phi/kernels/mean_all_grad_kernel.h"
#include "paddle/phi/kernels/mean_all_kernel.h"
#include "paddle/phi/kernels/p_norm_grad_kernel.h"
#include "paddle/phi/kernels/p_norm_kernel.h"
#include "paddle/phi/kernels/rmsprop_kernel.h"
#include "paddle/phi/kernels/scale_kernel.h"
#include "paddle/phi/kernels/softmax_grad_kernel.h"
#include "paddle/phi/kernels/softmax_kernel.h"
#include "paddle/phi/kernels/split_kernel.h"
#include "paddle/phi/kernels/squared_l2_norm_kernel.h"
#include "paddle/phi/kernels/tile_grad_kernel.h"
#include "paddle/phi/kernels/tile_kernel.h"
#include "paddle/phi/kernels/transpose_grad_kernel.h"
#include "paddle/phi/kernels/transpose_kernel.h"
#include "paddle/phi/kernels/tril_triu_kernel.h"
#include "paddle/phi/kernels/unsqueeze_kernel.h"
#include "paddle/phi/kernels/where_kernel.h"
#include "streams.h"

namespace phi {  // The headers of these three do not compile outside Paddle's own build.
template <class T, class Context>
void LinearV2GradKernel(const Context&, const DenseTensor&, const DenseTensor&, const DenseTensor&, const DenseTensor&,
                        bool, DenseTensor*, DenseTensor*, DenseTensor*);
template <class T, class Context>
void SwiGLUKernel(const Context&, const DenseTensor&, const paddle::optional<DenseTensor>&, DenseTensor*);
template <class T, class Context>
void SwiGLUGradKernel(const Context&, const DenseTensor&, const paddle::optional<DenseTensor>&, const DenseTensor&,
                      DenseTensor*, DenseTensor*);
}  // namespace phi

namespace {

using phi::CPUContext;
using phi::DenseTensor;
using Type = phi::DataType;
using Maybe = paddle::optional<DenseTensor>;

const CPUContext& host() {
  return *static_cast<CPUContext*>(phi::DeviceContextPool::Instance().Get(phi::CPUPlace()));
}

bool is_half(Type type) { return type == Type::FLOAT16 || type == Type::BFLOAT16; }

// The rest of this file is compiled for a quick build, but half precision spends its time here.
template <class From, class To>
__attribute__((optimize("O3"), flatten)) void convert(const void* from, void* to, int64_t count) {
  for (int64_t i = 0; i < count; ++i) static_cast<To*>(to)[i] = To(float(static_cast<const From*>(from)[i]));
}

void copy(const phi::DeviceContext& owner, const DenseTensor& from, DenseTensor* to) {
  to->Resize(from.dims());
  void* data = owner.Alloc(to, to->dtype());
  const int64_t count = from.numel();
  if (count == 0) return;
  if (from.dtype() == to->dtype()) std::memcpy(data, from.data(), count * phi::SizeOf(from.dtype()));
  else if (from.dtype() == Type::FLOAT16) convert<phi::dtype::float16, float>(from.data(), data, count);
  else if (from.dtype() == Type::BFLOAT16) convert<phi::dtype::bfloat16, float>(from.data(), data, count);
  else if (to->dtype() == Type::FLOAT16) convert<float, phi::dtype::float16>(from.data(), data, count);
  else convert<float, phi::dtype::bfloat16>(from.data(), data, count);
}

// The float32 stand-ins for the arguments of one kernel call.
class Widened {
 public:
  template <class T>
  const T& operator()(const T& attribute) { return attribute; }

  const DenseTensor& operator()(const DenseTensor& input) {
    DenseTensor* wide = blank(input);
    if (input.initialized()) copy(host(), input, wide);
    return *wide;
  }
  Maybe operator()(const Maybe& input) { return input ? Maybe((*this)(*input)) : paddle::none; }

  template <class T>
  std::vector<const T*> operator()(const std::vector<const T*>& inputs) {
    std::vector<const T*> wide;
    for (const T* input : inputs) wide.push_back(&(*this)(*static_cast<const DenseTensor*>(input)));
    return wide;
  }

  DenseTensor* operator()(DenseTensor* output) {
    return output ? outputs_.emplace_back(blank(*output), output).first : nullptr;
  }
  std::vector<DenseTensor*> operator()(std::vector<DenseTensor*> outputs) {
    for (DenseTensor*& output : outputs) output = (*this)(output);
    return outputs;
  }

  void narrow(const phi::DeviceContext& device) {
    for (auto [wide, output] : outputs_)
      if (wide->initialized()) copy(device, *wide, output);
  }

 private:
  DenseTensor* blank(const DenseTensor& like) {
    DenseTensor& wide = tensors_.emplace_back();
    const phi::DenseTensorMeta meta(is_half(like.dtype()) ? Type::FLOAT32 : like.dtype(), like.dims());
    wide.set_meta(meta);
    return &wide;
  }

  std::list<DenseTensor> tensors_;
  std::vector<std::pair<DenseTensor*, DenseTensor*>> outputs_;
};

// `device` is really a CustomContext, whose header needs Eigen. Only its base class is used.
template <auto kernel>
struct Half;
template <class... Args, void (*kernel)(const CPUContext&, Args...)>
struct Half<kernel> {
  static void run(const CPUContext& device, Args... args) {
    Widened wide;
    kernel(host(), wide(args)...);
    wide.narrow(device);
  }
};

// Under O2 the update is made on the float32 master weight, and the parameter is its rounded copy.
void adamw(const CPUContext& device, const DenseTensor& param, const DenseTensor& grad, const DenseTensor& rate,
           const DenseTensor& m1, const DenseTensor& m2, const Maybe& m2_max, const DenseTensor& pow1,
           const DenseTensor& pow2, const Maybe& master, const Maybe& skip, const phi::Scalar& beta1,
           const phi::Scalar& beta2, const phi::Scalar& epsilon, float ratio, float coeff, bool decay, bool lazy,
           int64_t rows, bool, bool global_pow, bool amsgrad, DenseTensor* param_out, DenseTensor* m1_out,
           DenseTensor* m2_out, DenseTensor* m2_max_out, DenseTensor* pow1_out, DenseTensor* pow2_out,
           DenseTensor* master_out) {
  Half<phi::AdamwDenseKernel<float, CPUContext>>::run(
      device, master ? *master : param, grad, rate, m1, m2, m2_max, pow1, pow2, paddle::none, skip, beta1, beta2,
      epsilon, ratio, coeff, decay, lazy, rows, false, global_pow, amsgrad, master ? master_out : param_out, m1_out,
      m2_out, m2_max_out, pow1_out, pow2_out, nullptr);
  if (master) copy(device, *master_out, param_out);
}

// The CPU's kernel checks that it works in place, which a fallback does not.
void rmsprop(const CPUContext& device, const DenseTensor& param, const DenseTensor& square, const DenseTensor& grad,
             const DenseTensor& moment, const DenseTensor& rate, const Maybe& mean, const Maybe& master, float epsilon,
             float decay, float momentum, bool centered, bool, DenseTensor* param_out, DenseTensor* moment_out,
             DenseTensor* square_out, DenseTensor* mean_out, DenseTensor* master_out) {
  Widened wide;
  DenseTensor weight = wide(master ? *master : param), new_moment = wide(moment), new_square = wide(square);
  Maybe new_mean = wide(mean);
  phi::RmspropDenseKernel<float, CPUContext>(host(), weight, new_square, wide(grad), new_moment, wide(rate), new_mean,
                                             paddle::none, epsilon, decay, momentum, centered, false, &weight,
                                             &new_moment, &new_square, new_mean.get_ptr(), nullptr);
  copy(device, weight, param_out), copy(device, new_moment, moment_out), copy(device, new_square, square_out);
  if (mean) copy(device, *new_mean, mean_out);
  if (master) copy(device, weight, master_out);
}

void identity(const CPUContext& device, const DenseTensor& x, int, bool, bool, DenseTensor* out) { copy(device, x, out); }

// A kernel runs on the host, so the host first waits for what is ahead of it on the stream. On a poisoned device that
// wait raises.
template <auto kernel>
struct InOrder;
template <class... Args, void (*kernel)(const CPUContext&, Args...)>
struct InOrder<kernel> {
  static void run(const CPUContext& device, Args... args) {
    if (IsAsynchronous() || IsPoisoned()) {
      KernelScope scope;
      static_cast<const phi::DeviceContext&>(device).Wait();
    }
    kernel(device, args...);
  }
};

// float32 is registered too. Paddle's fallback to the CPU gives an in-place result a new buffer, which cuts a
// parameter or a gradient loose from the fused storage that sharding keeps it in.
template <auto function>
void add_kernel(const char* name) {
  constexpr auto in_order = &InOrder<function>::run;
  using Impl = phi::KernelImpl<decltype(function), in_order>;
  const auto backend = phi::TransToPhiBackend(phi::CustomPlace("testdev"));
  auto& kernels = phi::KernelFactory::Instance().kernels()[name];
  for (Type type : {Type::FLOAT16, Type::BFLOAT16, Type::FLOAT32}) {
    phi::Kernel kernel(Impl::Compute, reinterpret_cast<void*>(&Impl::VariadicCompute));
    auto& args = *kernel.mutable_args_def();
    args = kernels.at({phi::Backend::CPU, phi::DataLayout::ALL_LAYOUT, Type::FLOAT32}).args_def();
    auto retarget = [&](phi::TensorArgDef& arg) {
      if (arg.backend == phi::Backend::CPU) arg.SetBackend(backend);
      if (arg.dtype == Type::FLOAT32) arg.SetDataType(type);
    };
    for (auto& arg : args.input_defs()) retarget(arg);
    for (auto& arg : args.output_defs()) retarget(arg);
    kernels[{backend, phi::DataLayout::ALL_LAYOUT, type}] = kernel;
  }
}

}  // namespace

#define HALF(name, Name) add_kernel<&Half<phi::Name##Kernel<float, CPUContext>>::run>(name)
#define WITH_GRAD(name, Name) HALF(name, Name), HALF(name "_grad", Name##Grad)

// A model that needs another operator fails with "kernel ... is not registered", and one line here adds it.
void add_kernels() {
  WITH_GRAD("add", Add), WITH_GRAD("multiply", Multiply), WITH_GRAD("divide", Divide);
  WITH_GRAD("matmul", Matmul), WITH_GRAD("linear_v2", LinearV2), WITH_GRAD("embedding", Embedding);
  WITH_GRAD("softmax", Softmax), WITH_GRAD("layer_norm", LayerNorm), WITH_GRAD("transpose", Transpose);
  WITH_GRAD("gelu", Gelu), WITH_GRAD("tanh", Tanh), WITH_GRAD("silu", Silu), WITH_GRAD("swiglu", SwiGLU);
  WITH_GRAD("mean_all", MeanAll), WITH_GRAD("expand", Expand), WITH_GRAD("p_norm", PNorm), WITH_GRAD("dot", Dot);
  HALF("subtract", Subtract), HALF("where", Where), HALF("add_n", AddN), HALF("concat_grad", ConcatGrad);
  WITH_GRAD("gather_nd", GatherNd), WITH_GRAD("tile", Tile), HALF("unsqueeze", Unsqueeze);
  HALF("squared_l2_norm", SquaredL2Norm), HALF("check_finite_and_unscale", CheckFiniteAndUnscale);
  WITH_GRAD("cross_entropy_with_softmax", CrossEntropyWithSoftmax), HALF("scale", Scale), HALF("full", Full);
  HALF("fill", Fill), HALF("triu", Triu), HALF("tril", Tril), HALF("square", Square);
  HALF("addmm", Addmm), HALF("index_add", IndexAdd), HALF("index_put", IndexPut), HALF("exp", Exp);
  WITH_GRAD("relu", Relu);
  // Paddle broadcasts parameters joined, and splits them back. On the CPU that would leave them in host memory.
  HALF("split", Split);
  add_kernel<&identity>("c_identity");
  add_kernel<&adamw>("adamw");
  add_kernel<&rmsprop>("rmsprop");
}
