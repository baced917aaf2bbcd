"""Methods that find a minimum cut of the pixel grid: Chan–Vese, Rousson–Deriche and GrabCut."""
