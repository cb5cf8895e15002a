"""Chat providers over HTTP: two wire protocols, and the services that speak them."""
