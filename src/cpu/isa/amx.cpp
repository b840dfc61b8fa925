// Intel's matrix unit, for matrix_kernels.h. Its instructions are written in assembly, because
// GCC's intrinsics do not tell the compiler which memory they read.
#include "cpu/isa/avx512.h"
#include "cpu/isa/matrix_kernels.h"

namespace needlefish::cpu {
namespace {

struct Local;

// Registers 0 to 3 hold the sums, [half of the rows][half of the channels]. Those from kInputs hold
// each half of the rows of x, and those from kWeights each half of the channels.
class Amx {
 public:
  explicit Amx(std::int64_t step_bytes) : step_bytes_(step_bytes) {
    Configuration configuration;
    for (int i = 0; i < kRegisters; ++i) {
      const bool holds_x = i >= kInputs && i < kWeights;
      configuration.row_bytes[i] = holds_x ? step_bytes : kMatrixRowBytes;
      configuration.rows[i] = i >= kWeights ? step_bytes / kWordBytes : kMatrixRows;
    }
    asm volatile("ldtilecfg %0" : : "m"(configuration));
  }
  Amx(const Amx&) = delete;
  Amx& operator=(const Amx&) = delete;
  // The system then need not save the registers when it switches threads.
  ~Amx() { asm volatile("tilerelease"); }

  template <int kHalves>
  [[gnu::always_inline]] static void clear() {
    for_sums<kHalves>([]<int kSums>(std::int64_t) {
      asm volatile("tilezero %%tmm%c0" : : "i"(kSums));
    });
  }

  template <int kHalves>
  [[gnu::always_inline]] static void load(const void* sums) {
    for_sums<kHalves>([=]<int kSums>(std::int64_t offset) {
      stream_rows<kSums>(static_cast<const std::byte*>(sums) + offset, kPanelRowBytes);
    });
  }

  template <int kHalves>
  [[gnu::always_inline]] static void store(void* sums) {
    for_sums<kHalves>([=]<int kSums>(std::int64_t offset) {
      store_rows<kSums>(static_cast<std::byte*>(sums) + offset, kPanelRowBytes);
    });
  }

  template <int kHalves, Operands kOperands>
  [[gnu::always_inline]] void add(const std::byte* x, const std::byte* weights) const {
    stream_rows<kInputs>(x, step_bytes_);
    load_rows<kWeights>(weights, kPanelRowBytes);
    multiply<kOperands, 0, 0>();
    load_rows<kWeights + 1>(weights + kMatrixRowBytes, kPanelRowBytes);
    multiply<kOperands, 0, 1>();
    if constexpr (kHalves == 2) {
      stream_rows<kInputs + 1>(x + kMatrixRows * step_bytes_, step_bytes_);
      multiply<kOperands, 1, 0>();
      multiply<kOperands, 1, 1>();
    }
  }

 private:
  static constexpr int kInputs = 4;
  static constexpr int kWeights = 6;
  static constexpr int kRegisters = 8;
  static constexpr std::int64_t kPanelRowBytes = kPanelChannels * kWordBytes;

  struct alignas(64) Configuration {
    std::uint8_t palette = 1;
    std::uint8_t reserved[15] = {};
    std::uint16_t row_bytes[16] = {};
    std::uint8_t rows[16] = {};
  };

  // Gives `visit` each register of sums, and its offset among the sums of a tile.
  template <int kHalves>
  [[gnu::always_inline]] static void for_sums(auto visit) {
    visit.template operator()<0>(0);
    visit.template operator()<1>(kMatrixRowBytes);
    if constexpr (kHalves == 2) {
      visit.template operator()<2>(kMatrixRows * kPanelRowBytes);
      visit.template operator()<3>(kMatrixRows * kPanelRowBytes + kMatrixRowBytes);
    }
  }

  template <int kRegister>
  [[gnu::always_inline]] static void load_rows(const std::byte* rows, std::int64_t stride) {
    asm volatile("tileloadd (%1,%2,1), %%tmm%c0"
                 :
                 : "i"(kRegister), "r"(rows), "r"(stride)
                 : "memory");
  }

  template <int kRegister>
  [[gnu::always_inline]] static void store_rows(std::byte* rows, std::int64_t stride) {
    asm volatile("tilestored %%tmm%c0, (%1,%2,1)"
                 :
                 : "i"(kRegister), "r"(rows), "r"(stride)
                 : "memory");
  }

  // These rows are used once, and must not push the weights out of the first-level cache.
  template <int kRegister>
  [[gnu::always_inline]] static void stream_rows(const std::byte* rows, std::int64_t stride) {
    asm volatile("tileloaddt1 (%1,%2,1), %%tmm%c0"
                 :
                 : "i"(kRegister), "r"(rows), "r"(stride)
                 : "memory");
  }

  template <Operands kOperands, int kRowHalf, int kChannelHalf>
  [[gnu::always_inline]] static void multiply() {
    constexpr int kX = kInputs + kRowHalf;
    constexpr int kW = kWeights + kChannelHalf;
    constexpr int kSums = 2 * kRowHalf + kChannelHalf;
    if constexpr (kOperands == Operands::kSignedCodes) {
      asm volatile("tdpbssd %%tmm%c0, %%tmm%c1, %%tmm%c2" : : "i"(kW), "i"(kX), "i"(kSums));
    } else if constexpr (kOperands == Operands::kUnsignedCodes) {
      asm volatile("tdpbsud %%tmm%c0, %%tmm%c1, %%tmm%c2" : : "i"(kW), "i"(kX), "i"(kSums));
    } else {
      asm volatile("tdpbf16ps %%tmm%c0, %%tmm%c1, %%tmm%c2" : : "i"(kW), "i"(kX), "i"(kSums));
    }
  }

  std::int64_t step_bytes_;
};

}  // namespace

constexpr MatrixKernels kAmxMatrices =
    matrix_kernels_of<Avx512Vectors<Local>, Amx>(/*least_nibble_rows=*/20, /*least_rows=*/8);

}  // namespace needlefish::cpu
