"""Methods that cluster pixels or regions: k-means, mean shift, Felzenszwalb and normalized cut."""
