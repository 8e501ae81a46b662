"""The steps of an object scan: masks, keyframes, poses and the dense cloud."""
