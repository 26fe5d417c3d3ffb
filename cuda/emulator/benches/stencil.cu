extern "C" __global__ void diffuse(float *next, const float *now, int width, int height) {
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
    if (x < 1 || y < 1 || x >= width - 1 || y >= height - 1) return;
    int i = y * width + x;
    next[i] = now[i] + 0.125f * (now[i - 1] + now[i + 1] + now[i - width] + now[i + width] - 4 * now[i]);
}
