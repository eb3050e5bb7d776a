#pragma once

#include "data/image/image.h"

namespace cohort {

// Antialiased bicubic resampling that gives the same bytes as torchvision's, which transformers'
// processor uses: width first and then height, in fixed point, with rounding to 8 bits after each.
RgbImage ResizeBicubic(RgbImage image, ImageSize size);

}  // namespace cohort
