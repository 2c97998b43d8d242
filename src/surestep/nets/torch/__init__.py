"""The torch back end: any module on any device, differentiated by autograd."""
