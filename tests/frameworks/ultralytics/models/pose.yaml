nc: 6
kpt_shape: [17, 3]
backbone: [[-1, 1, Conv, [8, 5, 4]], [-1, 1, Conv, [16, 3, 2]]]
head: [[[1], 1, Pose, [nc, kpt_shape]]]
