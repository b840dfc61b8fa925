// Runs compiled.pt2 without Python. Its argument is the path of libneedlefish_torch.so.
#include <ATen/ATen.h>
#include <dlfcn.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <iostream>

int main(int, char** argv) {
  if (!dlopen(argv[1], RTLD_NOW)) {  // Loading the library registers its operators.
    std::cerr << dlerror() << '\n';
    return 1;
  }
  torch::inductor::AOTIModelPackageLoader model("compiled.pt2");
  std::cout << model.run({at::ones({3, 512})})[0].sum().item<float>() << '\n';
}
