// Keeps the cells of a detector's output whose best score reaches `least`. One thread per cell.
// `kept` is an int, the count, followed by rows of floats: the cell's number, then its values.
extern "C" __global__ void candidate_filter(
    const float* table, int cells, int columns, int cell_step, int column_step,
    int first_score, int end_score, float least, int* kept)
{
    int cell = blockIdx.x * blockDim.x + threadIdx.x;
    if (cell >= cells) return;
    const float* values = table + cell * cell_step;
    bool passes = false;
    for (int column = first_score; column < end_score; column++)
        passes |= !(values[column * column_step] < least);  // NaN too, for postprocess to refuse
    if (!passes) return;
    float* row = (float*)(kept + 1) + atomicAdd(kept, 1) * (columns + 1);
    row[0] = cell;
    for (int column = 0; column < columns; column++) row[column + 1] = values[column * column_step];
}
