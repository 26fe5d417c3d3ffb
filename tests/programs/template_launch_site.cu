// Two launches of a template kernel from different lines.
// In an optimised build its host stub is inlined, and has the line of the definition.
// Truth (model-labelled): they come from lines 10 and 11.

template <int N>
__global__ void scale(float *p) { p[threadIdx.x] *= N; }
int main() {
    float *p;
    cudaMalloc(&p, 128);
    scale<2><<<1, 32>>>(p);
    scale<3><<<1, 32>>>(p);
    cudaDeviceSynchronize();
}
