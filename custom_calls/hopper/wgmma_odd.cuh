// The products of wgmma.cuh for N that is an odd multiple of 8, up to 120.
#pragma once

#include "hopper/wgmma.cuh"

namespace glm::hopper {

// clang-format off
#define GLM_EACH_4(F, G) F(0) G(1) G(2) G(3)
#define GLM_EACH_12(F, G) GLM_EACH_8(F, G) G(8) G(9) G(10) G(11)
#define GLM_EACH_20(F, G) GLM_EACH_16(F, G) G(16) G(17) G(18) G(19)
#define GLM_EACH_28(F, G) GLM_EACH_24(F, G) G(24) G(25) G(26) G(27)
#define GLM_EACH_36(F, G) GLM_EACH_32(F, G) G(32) G(33) G(34) G(35)
#define GLM_EACH_44(F, G) GLM_EACH_40(F, G) G(40) G(41) G(42) G(43)
#define GLM_EACH_52(F, G) GLM_EACH_48(F, G) G(48) G(49) G(50) G(51)
#define GLM_EACH_60(F, G) GLM_EACH_56(F, G) G(56) G(57) G(58) G(59)
// clang-format on

GLM_WGMMAS(8, 4, 5, 6, 7, 8, 9, 10)
GLM_WGMMAS(24, 12, 13, 14, 15, 16, 17, 18)
GLM_WGMMAS(40, 20, 21, 22, 23, 24, 25, 26)
GLM_WGMMAS(56, 28, 29, 30, 31, 32, 33, 34)
GLM_WGMMAS(72, 36, 37, 38, 39, 40, 41, 42)
GLM_WGMMAS(88, 44, 45, 46, 47, 48, 49, 50)
GLM_WGMMAS(104, 52, 53, 54, 55, 56, 57, 58)
GLM_WGMMAS(120, 60, 61, 62, 63, 64, 65, 66)

}  // namespace glm::hopper
