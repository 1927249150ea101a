/* Quantization. common/operators.h describes the columns. */
#ifndef COMMON_OPERATORS_QUANTIZATION_H
#define COMMON_OPERATORS_QUANTIZATION_H

// clang-format off
#define QUANTIZATION_OPERATORS(X) \
    X(DequantizeLinear, dequantize, 2, 3, 0, "?", "axis block_size output_dtype") \
    X(DynamicQuantizeLinear, dynamic_quantize, 1, 1, 0, "ufu", "") \
    X(QuantizeLinear, quantize, 2, 3, 0, "?", "axis block_size output_dtype precision saturate")
// clang-format on

#endif
