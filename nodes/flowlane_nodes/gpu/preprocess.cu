// From 8-bit planes to a model's input in one pass. One thread per pixel of the input.
// It includes no header, since NVRTC has no include path.

// The mean over a box, centred at x, y. A box one pixel wide is bilinear interpolation.
__device__ float mean_over(
    const unsigned char* plane, int pitch, int step, int width, int height,
    float x, float y, float box_width, float box_height)
{
    box_width = fmaxf(box_width, 1), box_height = fmaxf(box_height, 1);
    float left = x - box_width / 2, right = left + box_width;
    float top = y - box_height / 2, bottom = top + box_height;
    float sum = 0;
    for (int row = (int)floorf(top); row < bottom; row++) {
        const unsigned char* line = plane + min(max(row, 0), height - 1) * pitch;
        float across = 0;
        for (int column = (int)floorf(left); column < right; column++) {
            float share = fminf(column + 1, right) - fmaxf(column, left);
            across += share * line[min(max(column, 0), width - 1) * step];
        }
        sum += across * (fminf(row + 1, bottom) - fmaxf(row, top));
    }
    return sum / (box_width * box_height);
}

// Rounds to the nearest half, and a tie to the even one.
__device__ unsigned short as_half(float value)
{
    unsigned sign = value < 0 ? 0x8000 : 0;
    float size = fabsf(value);
    if (size >= 65520.0f) return sign | 0x7c00;
    int exponent;
    frexpf(fmaxf(size, 6.103515625e-5f), &exponent);  // below that, halves are evenly spaced
    return sign | (((exponent + 13) << 10) + (int)rintf(ldexpf(size, 11 - exponent)));
}

extern "C" __global__ void preprocess(
    // The stored picture: Y, U, V or R, G, B. The last two planes are `shrink` times smaller.
    const unsigned char* first, const unsigned char* second, const unsigned char* third,
    void* out, int first_pitch, int other_pitch, int first_step, int other_step, int shrink,
    int stored_width, int stored_height, int swap, int flip_x, int flip_y,
    // Where the upright picture lands in the input, and how the input is laid out.
    int left, int top, int scaled_width, int scaled_height, int width, int height,
    int channels, int channel_step, int pixel_step, int item_size,
    // For each channel: the weights of the three planes, an offset, the pad, a gain and a bias.
    const float* recipe)
{
    int pixel = blockIdx.x * blockDim.x + threadIdx.x;
    if (pixel >= width * height) return;
    float u = (pixel % width - left + 0.5f) / scaled_width;
    float v = (pixel / width - top + 0.5f) / scaled_height;
    bool is_inside = u > 0 && u < 1 && v > 0 && v < 1;
    float planes[3] = {0, 0, 0};
    if (is_inside) {
        u = flip_x ? 1 - u : u, v = flip_y ? 1 - v : v;
        float x = (swap ? v : u) * stored_width, y = (swap ? u : v) * stored_height;
        float box_width = (float)stored_width / (swap ? scaled_height : scaled_width);
        float box_height = (float)stored_height / (swap ? scaled_width : scaled_height);
        planes[0] = mean_over(
            first, first_pitch, first_step, stored_width, stored_height, x, y, box_width, box_height);
        for (int plane = 1; plane < 3; plane++)
            planes[plane] = mean_over(
                plane == 1 ? second : third, other_pitch, other_step,
                (stored_width + shrink - 1) / shrink, (stored_height + shrink - 1) / shrink,
                x / shrink, y / shrink, box_width / shrink, box_height / shrink);
    }
    for (int channel = 0; channel < channels; channel++) {
        const float* own = recipe + 7 * channel;
        float level = own[0] * planes[0] + own[1] * planes[1] + own[2] * planes[2] + own[3];
        float value = (is_inside ? fminf(fmaxf(level, 0), 255) : own[4]) * own[5] + own[6];
        int at = channel * channel_step + pixel * pixel_step;
        if (item_size == 4) ((float*)out)[at] = value;
        else if (item_size == 2) ((unsigned short*)out)[at] = as_half(value);
        else ((unsigned char*)out)[at] = (unsigned char)rintf(value);
    }
}
