"""libp2p streams, relays and the DHT, through the p2pd that hivemind ships."""
