// Answers each line of its input as `puppet.py` does. A line with "work" in it takes 4 GiB: through libtorch if it is
// built with WITH_LIBTORCH, and otherwise from the CUDA runtime.
#include <cuda_runtime.h>

#include <chrono>
#include <iostream>
#include <stdexcept>
#include <string>

#ifdef WITH_LIBTORCH
#include <ATen/ops/full.h>

static long work(long bytes) {
    auto values = at::full({bytes / 8}, 3, at::TensorOptions(at::kCUDA).dtype(at::kLong));
    return values.mul_(7).sum().item<long>();
}
#else
static long work(long bytes) {
    char *values;
    long last = 0;
    if (cudaMalloc((void **)&values, bytes) != cudaSuccess) throw std::runtime_error("out of memory");
    cudaMemset(values, 3, bytes);
    cudaMemcpy(&last, values + bytes - 4, 4, cudaMemcpyDeviceToHost);
    return cudaFree(values), last;
}
#endif

int main() {
    for (std::string line; std::getline(std::cin, line);) {
        auto started = std::chrono::steady_clock::now();
        try {
            long result = line == "\"\"" ? 0 : work(line.find("work") == std::string::npos ? 1024 : 4L << 30);
            std::chrono::duration<double> time = std::chrono::steady_clock::now() - started;
            std::cout << "{\"value\": [" << result << ", " << time.count() << "]}" << std::endl;
        } catch (const std::exception &) {
            std::cout << "{\"error\": \"out of memory\"}" << std::endl;
        }
    }
}
