nc: 6
backbone: [[-1, 1, Conv, [8, 5, 4]], [-1, 1, Conv, [16, 3, 2]]]
head: [[[1], 1, Detect, [nc]]]
