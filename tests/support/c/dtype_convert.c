#include "tests/support/c/dtype_convert.h"

#include <math.h>
#include <string.h>

constexpr int SIGN_BIT = 0x8000;

struct half_format {
    int fraction_bits, bias;
};

static struct half_format get_half_format(enum dtype dtype)
{
    return dtype == DTYPE_F16 ? (struct half_format){10, 15} : (struct half_format){7, 127};
}

static int get_infinity_bits(struct half_format format)
{
    return (2 * format.bias + 1) << format.fraction_bits;
}

/* Decodes `bits`, which have no sign. Infinity decodes as the power of two after the largest finite
 * value. */
static double half_decode_magnitude(struct half_format format, int bits)
{
    int one = 1 << format.fraction_bits, exponent = bits / one, fraction = bits % one;
    return ldexp(exponent ? one + fraction : 2 * fraction,
                 exponent - format.bias - format.fraction_bits);
}

static double half_decode(struct half_format format, int bits)
{
    int magnitude_bits = bits & ~SIGN_BIT, infinity = get_infinity_bits(format);
    double magnitude = magnitude_bits < infinity    ? half_decode_magnitude(format, magnitude_bits)
                       : magnitude_bits == infinity ? INFINITY
                                                    : NAN;
    return bits & SIGN_BIT ? -magnitude : magnitude;
}

static int half_encode(struct half_format format, double value)
{
    int sign = signbit(value) ? SIGN_BIT : 0, infinity = get_infinity_bits(format);
    double magnitude = fabs(value);
    if (isnan(value))
        return infinity | 1 << (format.fraction_bits - 1);
    if (magnitude >= half_decode_magnitude(format, infinity))
        return sign | infinity;
    int exponent = ilogb(fmax(magnitude, ldexp(1, 1 - format.bias)));
    int significand = (int)nearbyint(ldexp(magnitude, format.fraction_bits - exponent));
    return sign | (((exponent + format.bias - 1) << format.fraction_bits) + significand);
}

double dtype_load_double(enum dtype dtype, const void *element)
{
    switch (dtype) {
    case DTYPE_F32:
        return *(const float *)element;
    case DTYPE_I8:
        return *(const int8_t *)element;
    case DTYPE_I16:
        return *(const int16_t *)element;
    case DTYPE_I32:
        return *(const int32_t *)element;
    default:
        return half_decode(get_half_format(dtype), *(const uint16_t *)element);
    }
}

void dtype_store_double(enum dtype dtype, void *element, double value)
{
    switch (dtype) {
    case DTYPE_F32:
        *(float *)element = (float)value;
        break;
    case DTYPE_I8:
        *(uint8_t *)element = (uint8_t)(int64_t)value;
        break;
    case DTYPE_I16:
        *(uint16_t *)element = (uint16_t)(int64_t)value;
        break;
    case DTYPE_I32:
        *(uint32_t *)element = (uint32_t)(int64_t)value;
        break;
    default:
        *(uint16_t *)element = (uint16_t)half_encode(get_half_format(dtype), value);
    }
}

double dtype_round_double(enum dtype dtype, double value)
{
    alignas(4) unsigned char element[4];
    dtype_store_double(dtype, element, value);
    return dtype_load_double(dtype, element);
}

double dtype_compute_error(enum dtype dtype, double rounded, double exact)
{
    if (dtype != DTYPE_F16 && dtype != DTYPE_BF16)
        return fabs(rounded - exact);
    struct half_format format = get_half_format(dtype);
    int bits = half_encode(format, fabs(rounded));
    double middle = half_decode_magnitude(format, bits), target = signbit(rounded) ? -exact : exact;
    double below =
        bits ? half_decode_magnitude(format, bits - 1) : -half_decode_magnitude(format, 1);
    double above = isinf(rounded) ? INFINITY : half_decode_magnitude(format, bits + 1);
    return fmax(0, fmax((below + middle) / 2 - target, target - (middle + above) / 2));
}
