// Runs the AMX instructions of the product on a processor that lacks them, from the signal that each one raises.
// It follows Intel's manual, and aborts on any other form of instruction or any tile that is not set to its full size.
#include <signal.h>
#include <ucontext.h>

#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace {

struct State {
  uint32_t tiles[8][16][16];
  bool configured;
};
thread_local State state;
std::atomic<int64_t> products;

void Require(bool condition) {
  if (!condition) abort();
}

float AsFloat(uint32_t bits) {
  float value;
  memcpy(&value, &bits, 4);
  return value;
}

void Configure(const uint8_t* given) {
  uint8_t expected[64] = {1};
  for (int tile = 0; tile < 8; ++tile) expected[16 + 2 * tile] = 64, expected[48 + tile] = 16;
  Require(!memcmp(given, expected, 64));
  state = {{}, true};
}

void AddProducts(uint32_t (&sums)[16][16], const uint32_t (&left)[16][16], const uint32_t (&right)[16][16]) {
  for (int row = 0; row < 16; ++row) {
    float totals[16], even[16] = {}, odd[16] = {};
    for (int step = 0; step < 16; ++step) {
      for (int column = 0; column < 16; ++column) {
        even[column] += AsFloat(left[row][step] << 16) * AsFloat(right[step][column] << 16);
        odd[column] += AsFloat(left[row][step] & 0xffff0000) * AsFloat(right[step][column] & 0xffff0000);
      }
    }
    for (int column = 0; column < 16; ++column)
      totals[column] = AsFloat(sums[row][column]) + (even[column] + odd[column]);
    memcpy(sums[row], totals, 64);
  }
  ++products;
}

void Emulate(int, siginfo_t*, void* context) {
  constexpr int kRegisters[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                                REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
  greg_t* const values = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  const uint8_t* const code = reinterpret_cast<const uint8_t*>(values[REG_RIP]);
  Require(code[0] == 0xc4 && (code[1] & 0x1f) == 2);  // a three-byte VEX prefix, for the map 0F38
  const int prefix = code[2] & 3, third = ~code[2] >> 3 & 15, opcode = code[3];
  const int mode = code[4] >> 6, tile = code[4] >> 3 & 7, second = code[4] & 7;
  const bool indexed = mode != 3 && second == 4;
  const int base = (indexed ? code[5] & 7 : second) | (code[1] & 0x20 ? 0 : 8);
  const int index = indexed ? (code[5] >> 3 & 7) | (code[1] & 0x40 ? 0 : 8) : 4;
  Require(mode != 2 && (mode != 1 || !code[5 + indexed]));  // no displacement
  uint8_t* const address = reinterpret_cast<uint8_t*>(values[kRegisters[base]]);
  const int64_t stride = index == 4 ? 0 : values[kRegisters[index]] << (code[5] >> 6);
  values[REG_RIP] += 5 + indexed + (mode == 1);

  if (opcode == 0x49 && prefix == 0) return mode == 3 ? void(state.configured = false) : Configure(address);
  Require(state.configured);
  auto& tiles = state.tiles;
  if (opcode == 0x49 && prefix == 3) {
    memset(tiles[tile], 0, sizeof(tiles[tile]));
  } else if (opcode == 0x4b && prefix == 3) {
    for (int row = 0; row < 16; ++row) memcpy(tiles[tile][row], address + row * stride, 64);
  } else if (opcode == 0x4b && prefix == 2) {
    for (int row = 0; row < 16; ++row) memcpy(address + row * stride, tiles[tile][row], 64);
  } else {
    Require(opcode == 0x5c && prefix == 2 && tile != second && tile != third && second != third);
    AddProducts(tiles[tile], tiles[second], tiles[third]);
  }
}

}  // namespace

extern "C" void install() {
  struct sigaction action = {};
  action.sa_sigaction = Emulate, action.sa_flags = SA_SIGINFO;
  sigaction(SIGILL, &action, nullptr);
}

extern "C" int64_t emulated_products() { return products; }
