#include "tensor/errors.h"

namespace singe {

void raise_named(std::string_view op) {
  const auto named = [&](const std::exception& error) {
    return c10::str("singe::", op, ": ", error.what());
  };
  try {
    throw;
  } catch (const BadIndex& error) {
    C10_THROW_ERROR(IndexError, named(error));
  } catch (const BadValue& error) {
    C10_THROW_ERROR(ValueError, named(error));
  } catch (const BadType& error) {
    C10_THROW_ERROR(TypeError, named(error));
  } catch (const Unsupported& error) {
    C10_THROW_ERROR(NotImplementedError, named(error));
  } catch (const Refusal& error) {
    C10_THROW_ERROR(Error, named(error));
  }
}

}  // namespace singe
