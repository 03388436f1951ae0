"""Making a saved graph load without hvd_tf."""
