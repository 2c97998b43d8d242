/* The header's functions as symbols, for Fortran and other languages to link to. */
#define SURESTEP_API
#include "surestep.h"
