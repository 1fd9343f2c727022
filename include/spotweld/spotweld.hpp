// The whole C++ API.
#pragma once

#include "spotweld/activation.hpp"
#include "spotweld/check.hpp"
#include "spotweld/dsa.hpp"
#include "spotweld/dsa_block.hpp"
#include "spotweld/dsa_kernels.hpp"
#include "spotweld/dtype.hpp"
#include "spotweld/errors.hpp"
#include "spotweld/gemm.hpp"
#include "spotweld/info.hpp"
#include "spotweld/norm.hpp"
#include "spotweld/quant.hpp"
#include "spotweld/rope.hpp"
#include "spotweld/sampling.hpp"
#include "spotweld/softmax.hpp"
#include "spotweld/tensor.hpp"
