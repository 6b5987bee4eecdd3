// The stored `diagnosis` byte: a detection's error type, and the flags above it.
#pragma once

// TIDE's error types for detections. A detection that is ignored has one too.
enum ErrorType { NO_ERROR, WRONG_CLASS, WRONG_PLACE, WRONG_BOTH, DUPLICATE, BACKGROUND, ERROR_TYPES };

// FIXABLE: of the wrong-class and wrong-position errors about a GT that nothing found, this has the best score.
// PAIRED: matching without regard to class gave it a GT that counts. ABSORBED: one that is ignored.
enum DiagnosisFlag { ERROR_TYPE_BITS = 7, FIXABLE = 8, PAIRED = 16, ABSORBED = 32 };
