"""Objects at s3://, gs://, az:// and http(s):// addresses."""
