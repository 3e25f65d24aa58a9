/* The inner loop of between_pixels.py, which has the same in NumPy for an install without a compiler.
 *
 * It must round as cairo does, so it is compiled with -ffp-contract=off.
 */
#include <stdint.h>

#if defined(__x86_64__) && defined(__GLIBC__)
__attribute__((target_clones("avx2", "default")))
#endif
void inside_tiles(const uint8_t *band, int64_t pitch, const int64_t *offsets, const float *weights, int64_t count,
                  int64_t size, uint8_t *restrict strip)
{
    const float unit = 1.0f / 255;
    for (int64_t row = 0; row < size; row++) {
        for (int64_t patch = 0; patch < count; patch++) {
            const uint8_t *upper = band + row * pitch + 3 * offsets[patch];
            const uint8_t *lower = upper + pitch;
            const float *weight = weights + 4 * patch;
            uint8_t *out = strip + (row * count + patch) * 3 * size;
            for (int64_t i = 0; i < 3 * size; i++) {
                float total = upper[i] * unit * weight[0];
                total += upper[i + 3] * unit * weight[1];
                total += lower[i] * unit * weight[2];
                total += lower[i + 3] * unit * weight[3];
                int32_t value = (int32_t)total;
                out[i] = value < 255 ? value : 255;
            }
        }
    }
}
