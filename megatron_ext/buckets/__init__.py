"""Reading objects at s3://, gs:// and az:// URLs, through obstore. Nothing is ever written to a bucket."""
